# Three stages that meet in one writable Dataset: apply each when the one before it has completed. Each finds what the
# last one wrote in the cache, on whichever node it runs. The Secret is that of dataset.yaml; the image needs pyarrow.
apiVersion: stoker.dev/v1alpha1
kind: Dataset
metadata:
  name: work
spec:
  sources:
    - uri: s3://ml-data/work
      endpoint: http://minio.storage:9000  # leave out for Amazon S3
      secretRef: {name: s3-keys}
      writable: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: preprocess
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: your-image
          command: [python, -c]
          args:
            - |
              import os, pyarrow, pyarrow.parquet
              os.makedirs("/work/_temporary", exist_ok=True)
              pyarrow.parquet.write_table(pyarrow.table({"x": range(100_000)}), "/work/_temporary/part-0.parquet")
              os.rename("/work/_temporary", "/work/features")
          volumeMounts:
            - {name: work, mountPath: /work}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: work}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations:
        stoker.dev/datasets: work:/work
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: your-image
          command: [python, -c]
          args:
            - |
              import os, pathlib, pyarrow.parquet
              total = sum(pyarrow.parquet.read_table("/work/features")["x"].to_pylist())
              for step in range(3):
                  pathlib.Path("/work/model.tmp").write_text(f"step {step}: {total}\n")
                  os.replace("/work/model.tmp", "/work/model")
          resources:
            limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: 3
  selector:
    matchLabels: {app: serve}
  template:
    metadata:
      labels: {app: serve}
      annotations:
        stoker.dev/datasets: work:/work:ro  # read-only mounts have the fastest hits
    spec:
      terminationGracePeriodSeconds: 1
      topologySpreadConstraints:
        - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: serve}}}
      containers:
        - name: main
          image: your-image
          command: [sh, -c, "cat /work/model && sleep infinity"]
