# A prefix of an S3 bucket as the Dataset `imagenet`. Put in your own bucket, endpoint and keys.
apiVersion: v1
kind: Secret
metadata:
  name: s3-keys
stringData:
  AWS_ACCESS_KEY_ID: YOUR_ACCESS_KEY
  AWS_SECRET_ACCESS_KEY: YOUR_SECRET_KEY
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
