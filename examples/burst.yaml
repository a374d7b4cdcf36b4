# NVMe caches on premises, and cloud nodes that come and go. Those keep little, and read the store directly rather than
# across the link. A pod uses the runtime of the node that it lands on. The Secret is that of dataset.yaml.
apiVersion: stoker.dev/v1alpha1
kind: CacheRuntime
metadata:
  name: on-premises
spec:
  nodeSelector: {example.com/site: on-premises}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  tiers:
    - {path: /mnt/nvme/stoker, size: 2Ti}
---
apiVersion: stoker.dev/v1alpha1
kind: CacheRuntime
metadata:
  name: burst
spec:
  nodeSelector: {example.com/site: cloud}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  tiers:
    - {medium: Memory, size: 1Gi}
---
apiVersion: stoker.dev/v1alpha1
kind: Dataset
metadata:
  name: imagenet
spec:
  sources:
    - uri: s3://ml-data/imagenet
      endpoint: http://minio.storage:9000  # leave out for Amazon S3
      secretRef: {name: s3-keys}
  runtimes: [on-premises, burst]
