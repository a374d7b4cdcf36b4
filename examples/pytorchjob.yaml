# The annotation goes on each pod template: pods do not inherit the job's own. All of them get the same snapshot.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: resnet
spec:
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            stoker.dev/datasets: imagenet:/data
        spec:
          containers:
            - name: pytorch
              image: pytorch/pytorch
              command: [sh, -c, "find /data -type f -exec sha256sum {} +"]  # your training script
              resources:
                limits: {nvidia.com/gpu: 1}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
