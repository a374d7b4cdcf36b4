{{- if .Values.workers.tls }}
apiVersion: v1
kind: Secret
metadata:
  name: stoker-peer-tls
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ include "stoker.labels" "worker" }}
type: kubernetes.io/tls
data: {{ include "stoker.certificate" (dict "namespace" .Release.Namespace "name" "stoker-peer-tls" "host" "stoker-worker") }}
{{- end }}
