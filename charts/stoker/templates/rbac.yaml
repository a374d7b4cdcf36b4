{{- range list "operator" "webhook" "worker" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-{{ . }}
  namespace: {{ $.Release.Namespace | quote }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-operator
rules:
  - apiGroups: [stoker.dev]
    resources: [datasets, cacheruntimes]
    verbs: [list, watch]
  - apiGroups: [stoker.dev]
    resources: [datasets/status, cacheruntimes/status]
    verbs: [patch]
  # The Secrets that Datasets name. The operator cannot list those of other namespaces.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stoker-operator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stoker-operator}
subjects:
  - {kind: ServiceAccount, name: stoker-operator, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-operator
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, create, patch, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, create, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-worker
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch]
{{- range list "operator" "worker" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stoker-{{ . }}
  namespace: {{ $.Release.Namespace | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stoker-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: stoker-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
