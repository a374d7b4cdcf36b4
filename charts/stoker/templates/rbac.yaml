{{- range list "operator" "webhook" "worker" "node-plugin" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stoker-{{ . }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- if eq . "worker" }}
  annotations: {{ toJson $.Values.workers.serviceAccountAnnotations }}
  {{- end }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-operator
rules:
  - apiGroups: [stoker.dev]
    resources: [datasets, cacheruntimes, preloadjobs]
    verbs: [list, watch]
  - apiGroups: [stoker.dev]
    resources: [datasets/status, cacheruntimes/status, preloadjobs/status]
    verbs: [patch]
  # For `preload: OnCreate` and `ttlSecondsAfterFinished`.
  - apiGroups: [stoker.dev]
    resources: [preloadjobs]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The Secrets that Datasets name, and the one with each Dataset's keys. It cannot list those of other namespaces.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, patch]
  # Each Dataset's claim. Setting the owner of an existing object takes the right to delete it.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    resourceNames: [csi.stoker.dev]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-webhook
rules:
  - {apiGroups: [stoker.dev], resources: [datasets], verbs: [get, list]}
  - {apiGroups: [stoker.dev], resources: [cacheruntimes], verbs: [list]}
---
# To find the job that a pod belongs to and why its Dataset is not ready, and to tell it of trouble with a mount.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stoker-node-plugin
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets], verbs: [get]}
  - {apiGroups: [stoker.dev], resources: [datasets], verbs: [get]}
{{- range list "operator" "webhook" "node-plugin" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stoker-{{ . }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stoker-{{ . }}}
subjects:
  - {kind: ServiceAccount, name: stoker-{{ . }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-operator
  namespace: {{ .Release.Namespace | quote }}
rules:
  - apiGroups: [""]
    resources: [secrets, services]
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
    resources: [secrets, pods]
    verbs: [list, watch]
---
# To tell an uninstall from an upgrade.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stoker-node-plugin
  namespace: {{ .Release.Namespace | quote }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [stoker-node-plugin], verbs: [get]}
{{- range list "operator" "worker" "node-plugin" }}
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
