# One namespace has the keys and the cached copy. Another reads it under a name of its own.
apiVersion: stoker.dev/v1alpha1
kind: Dataset
metadata:
  name: imagenet
  namespace: data-platform
spec:
  sources:
    - uri: s3://ml-data/imagenet
      endpoint: http://minio.storage:9000  # leave out for Amazon S3
      secretRef: {name: s3-keys}
  sharedWith: [team-*]
---
apiVersion: stoker.dev/v1alpha1
kind: Dataset
metadata:
  name: images
  namespace: team-vision
spec:
  sources:
    - uri: dataset://data-platform/imagenet
