# The workers read the data, so only their template is annotated.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: horovod
spec:
  slotsPerWorker: 1
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: mpioperator/openmpi
              command: [mpirun, --allow-run-as-root, -n, "2"]
              args: [sh, -c, "find /data -type f -exec sha256sum {} +"]  # your training script
    Worker:
      replicas: 2
      template:
        metadata:
          annotations:
            stoker.dev/datasets: imagenet:/data
        spec:
          containers:
            - name: worker
              image: mpioperator/openmpi
              resources:
                limits: {nvidia.com/gpu: 1}
