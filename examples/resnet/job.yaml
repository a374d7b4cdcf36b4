# Trains on the Dataset of ../dataset.yaml. First: kubectl create configmap resnet --from-file examples/resnet/train.py
apiVersion: batch/v1
kind: Job
metadata:
  name: resnet
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        stoker.dev/datasets: imagenet:/data
    spec:
      restartPolicy: Never
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: train
          image: pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime # any with PyTorch, NumPy and Pillow
          command: [python, /code/train.py, /data/train]
          resources:
            limits: {nvidia.com/gpu: 1} # leave out to train on the CPU
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: batches, mountPath: /dev/shm}
      volumes:
        - name: code
          configMap: {name: resnet}
        # The DataLoader's processes pass batches through shared memory, of which a container has only 64Mi.
        - name: batches
          emptyDir: {medium: Memory}
