{{/* A cluster has one CSI driver of a name, and so one Stoker: names do not depend on the release's. */}}

{{- define "stoker.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "stoker.labels" -}}
{app.kubernetes.io/name: stoker, app.kubernetes.io/component: {{ . }}}
{{- end }}

{{/* The operator and the webhook are one program with two roles. This is what their containers share. */}}
{{- define "stoker.operatorContainer" -}}
image: {{ include "stoker.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [python, -m, stoker.operator]
env:
  - name: STOKER_INSTALLATION
    value: {{ dict
      "namespace" .Release.Namespace
      "image" (include "stoker.image" .)
      "imagePullPolicy" .Values.image.pullPolicy
      "imagePullSecrets" .Values.image.pullSecrets
      "workerServiceAccount" "stoker-worker"
      "sidecarResources" (.Values.sidecar.resources | default dict)
      | toJson | quote }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
