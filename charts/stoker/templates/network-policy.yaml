{{- if .Values.networkPolicy.enabled }}
{{- $workers := "{matchLabels: {app.kubernetes.io/name: stoker}, matchExpressions: [{key: stoker.dev/runtime, operator: Exists}]}" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-closed
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: stoker}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-workers
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector: {{ $workers }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ $workers }}}]
      ports: [{port: 9401}]
    - from: [{podSelector: {matchLabels: {{ include "stoker.labels" "operator" }}}}]
      ports: [{port: 9400}]
    - ports: [{port: 9300}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-metrics
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: stoker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Values.monitoring.prometheusNamespace | quote }}}
      ports: [{port: 9402}]
---
# These two from anywhere, as the API server is no pod.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-webhook
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{ include "stoker.labels" "webhook" }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stoker-api
  namespace: {{ .Release.Namespace | quote }}
spec:
  podSelector:
    matchLabels: {{ include "stoker.labels" "operator" }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9403}]
{{- end }}
