# Kubeflow Trainer 2.2 or later. A TrainJob has no pod template, so it patches that of its runtime.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: finetune
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: pytorch/pytorch
    command: [sh, -c, "find /data -type f -exec sha256sum {} +"]  # your training script
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: 1}
  runtimePatches:
    - manager: example.com/data
      trainingRuntimeSpec:
        template:
          spec:
            replicatedJobs:
              - name: node
                template:
                  spec:
                    template:
                      metadata:
                        annotations:
                          stoker.dev/datasets: imagenet:/data
