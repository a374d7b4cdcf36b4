image:
  # Build it from the Dockerfile, and put it where every node can pull it.
  repository: stoker
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # For Stoker's own pods, as [{name: NAME}]. A sidecar is pulled with the secrets of the pod that it joins.
  pullSecrets: []

defaultRuntime:
  # Whether to make the CacheRuntime `default`, which serves the Datasets that name no other.
  enabled: true
  # See `kubectl explain cacheruntime.spec`.
  spec:
    nodeSelector: {}
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists}
      - {key: amd.com/gpu, operator: Exists}
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    tiers:
      - {path: /var/lib/stoker, size: 10Gi}

sidecar:
  # It needs about 50Mi for each Dataset of its pod, and 150 bytes for each file that the pod has looked up.
  resources:
    requests: {cpu: 50m, memory: 96Mi}

operator:
  resources:
    requests: {cpu: 20m, memory: 128Mi}

webhook:
  replicas: 2
  resources:
    requests: {cpu: 20m, memory: 128Mi}

nodePlugin:
  kubeletDir: /var/lib/kubelet
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 20m, memory: 64Mi}
