{{- if .Values.defaultRuntime.enabled }}
{{- $spec := deepCopy .Values.defaultRuntime.spec }}
{{- if not $spec.nodeSelector }}
  {{- /* What was chosen before counts first: the GPU nodes may be scaled to zero just now. */}}
  {{- $seen := list }}
  {{- if .Release.IsUpgrade }}
    {{- $seen = append $seen (lookup "stoker.dev/v1alpha1" "CacheRuntime" "" "default" | dig "spec" "nodeSelector" dict | list) }}
  {{- end }}
  {{- $ofNodes := list }}
  {{- range (lookup "v1" "Node" "" "").items }}{{ $ofNodes = append $ofNodes .metadata.labels }}{{ end }}
  {{- range $labelSets := append $seen $ofNodes }}
    {{- range $.Values.defaultRuntime.gpuLabels }}
      {{- $label := split "=" . }}
      {{- range $labelSets }}
        {{- if and (not $spec.nodeSelector) (hasKey . $label._0) (eq (get . $label._0) $label._1) }}
          {{- $_ := set $spec "nodeSelector" (dict $label._0 $label._1) }}
          {{- $_ := set $spec "clients" ($spec.clients | default (dict "tolerations" ($spec.tolerations | default list))) }}
        {{- end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
apiVersion: stoker.dev/v1alpha1
kind: CacheRuntime
metadata:
  name: default
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
