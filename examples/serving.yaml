# Serves a model from a copy on every node, and sees a new one without a restart. The Secret is that of dataset.yaml.
apiVersion: stoker.dev/v1alpha1
kind: Dataset
metadata:
  name: models
spec:
  sources:
    - uri: s3://ml-data/models
      endpoint: http://minio.storage:9000  # leave out for Amazon S3
      secretRef: {name: s3-keys}
  consistency: Live
  refresh: 5s
---
apiVersion: stoker.dev/v1alpha1
kind: PreloadJob
metadata:
  name: models
spec:
  dataset: models
  placement: EveryNode
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model-server
spec:
  selector:
    matchLabels: {app: model-server}
  template:
    metadata:
      labels: {app: model-server}
      annotations:
        stoker.dev/datasets: models:/models
        stoker.dev/containers: server
        stoker.dev/sidecar-memory-limit: 256Mi
    spec:
      terminationGracePeriodSeconds: 5
      containers:
        - name: server
          image: python:3.11-slim
          command: [python, -m, http.server, --directory, /models, "8000"]  # your model server
          readinessProbe:
            httpGet: {path: /, port: 8000}
