{{- /* An upgrade keeps the certificate, or the API server would distrust the running webhook for a while. */}}
{{- $tls := (lookup "v1" "Secret" .Release.Namespace "stoker-webhook-tls").data }}
{{- if not $tls }}
{{- $host := printf "stoker-webhook.%s.svc" .Release.Namespace }}
{{- $ca := genCA "stoker-webhook-ca" 3650 }}
{{- $cert := genSignedCert "stoker-webhook" nil (list $host) 3650 $ca }}
{{- $tls = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $cert.Cert) "tls.key" (b64enc $cert.Key) }}
{{- end }}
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
  - name: inject.stoker.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    # A pod that asked for data must not start without it. No other pod depends on the webhook.
    failurePolicy: Fail
    matchConditions:
      - name: asks-for-datasets
        expression: has(object.metadata.annotations) && 'stoker.dev/datasets' in object.metadata.annotations
    reinvocationPolicy: IfNeeded
    timeoutSeconds: 10
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    clientConfig:
      caBundle: {{ index $tls "ca.crt" }}
      service: {name: stoker-webhook, namespace: {{ .Release.Namespace | quote }}, path: /inject}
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
        stoker.dev/certificate: {{ index $tls "tls.crt" | sha256sum | quote }}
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
