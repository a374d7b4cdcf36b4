# Annotate the templates of the roles that read data. A parameter server needs none.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: inception
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            stoker.dev/datasets: imagenet:/data
        spec:
          containers:
            - name: tensorflow
              image: tensorflow/tensorflow:latest-gpu
              command: [sh, -c, "find /data -type f -exec sha256sum {} +"]  # your training script
              resources:
                limits: {nvidia.com/gpu: 1}
