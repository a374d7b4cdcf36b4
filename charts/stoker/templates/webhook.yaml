{{- $host := printf "stoker-webhook.%s.svc" .Release.Namespace }}
{{- $tls := include "stoker.certificate" (dict "namespace" .Release.Namespace "name" "stoker-webhook-tls" "host" $host) | fromJson }}
apiVersion: v1
kind: Secret
metadata:
  name: stoker-webhook-tls
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "stoker.labels" "webhook" }}
type: kubernetes.io/tls
data: {{ toJson $tls }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: stoker
  labels: {{ include "stoker.labels" "webhook" }}
webhooks:
  {{- $annotated := "has(object.metadata.annotations) && object.metadata.annotations.exists(key, key.lowerAscii().startsWith('stoker.dev/'))" }}
  {{- $hostPath := "has(object.spec.volumes) && object.spec.volumes.exists(v, has(v.hostPath) && v.hostPath.path.matches('^/+mnt/+stoker/+[^/]'))" }}
  {{- $volume := "has(object.spec.volumes) && object.spec.volumes.exists(v, has(v.persistentVolumeClaim) || (has(v.csi) && v.csi.driver == 'csi.stoker.dev'))" }}
  {{- /* A pod that asks for injection must not start without its data. The others only lose their steering. */}}
  {{- range list
    (dict "name" "inject" "policy" "Fail" "seconds" 10 "when" (printf "(%s) || (%s)" $annotated $hostPath))
    (dict "name" "steer" "policy" "Ignore" "seconds" 2 "when" (printf "!(%s) && %s" $annotated $volume))
  }}
  - name: {{ .name }}.stoker.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ .policy }}
    timeoutSeconds: {{ .seconds }}
    matchConditions:
      - name: asks-for-datasets
        expression: {{ .when | quote }}
      - name: is-not-stokers-own
        expression: {{ printf "request.namespace != '%s' || !has(object.metadata.labels) || !('stoker.dev/runtime' in object.metadata.labels)" $.Release.Namespace | quote }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    clientConfig:
      caBundle: {{ index $tls "ca.crt" }}
      service: {name: stoker-webhook, namespace: {{ $.Release.Namespace | quote }}, path: /inject}
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stoker-webhook
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ include "stoker.labels" "webhook" }}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "stoker.labels" "webhook" }}
spec:
  selector: {{ include "stoker.labels" "webhook" }}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "stoker.labels" "webhook" }}
spec:
  replicas: {{ .Values.webhook.replicas }}
  selector:
    matchLabels: {{ include "stoker.labels" "webhook" }}
  template:
    metadata:
      labels: {{ include "stoker.labels" "webhook" }}
      annotations:
        checksum/certificate: {{ index $tls "tls.crt" | sha256sum | quote }}
    spec:
      serviceAccountName: stoker-webhook
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "stoker.labels" "webhook" }}
      containers:
        - name: webhook
          {{- include "stoker.operatorContainer" . | nindent 10 }}
          args: [webhook]
          ports:
            - {name: https, containerPort: 9443}
            - {name: metrics, containerPort: 9402}
          resources: {{ toJson .Values.webhook.resources }}
          startupProbe:
            tcpSocket: {port: https}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            tcpSocket: {port: https}
            periodSeconds: 20
          lifecycle:
            # Keeps answering until the Service has stopped sending requests here.
            preStop: {exec: {command: [sleep, "3"]}}
          volumeMounts:
            - {name: tls, mountPath: /etc/stoker/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: stoker-webhook-tls}
