{{- /* Helm installs crds/ only where they are missing, so this Job applies those of the image. */}}
{{- define "stoker.hook" -}}
{helm.sh/hook: "pre-install,pre-upgrade", helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded", helm.sh/hook-weight: "{{ . }}"}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-crds
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ include "stoker.hook" 0 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-crds
  annotations: {{ include "stoker.hook" 0 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [cacheruntimes.stoker.dev, datasets.stoker.dev, preloadjobs.stoker.dev]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stoker-crds
  annotations: {{ include "stoker.hook" 0 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stoker-crds}
subjects:
  - {kind: ServiceAccount, name: stoker-crds, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: stoker-crds
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ include "stoker.hook" 1 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      labels: {{ include "stoker.labels" "crds" }}
    spec:
      serviceAccountName: stoker-crds
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: crds
          {{- include "stoker.operatorContainer" . | nindent 10 }}
          args: [crds]
          resources: {{ toJson .Values.operator.resources }}
