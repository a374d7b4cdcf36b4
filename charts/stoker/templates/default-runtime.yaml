{{- if .Values.defaultRuntime.enabled }}
apiVersion: stoker.dev/v1alpha1
kind: CacheRuntime
metadata:
  name: default
spec:
  {{- toYaml .Values.defaultRuntime.spec | nindent 2 }}
{{- end }}
