# A second cache, on the NVMe disks of the GPU nodes. A Dataset uses it with `runtimes: [nvme]`.
apiVersion: stoker.dev/v1alpha1
kind: CacheRuntime
metadata:
  name: nvme
spec:
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  tiers:
    - {path: /mnt/nvme/stoker, size: 2Ti}
