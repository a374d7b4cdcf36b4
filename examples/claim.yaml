# A Job that needs no webhook. Each Dataset has a claim of its own name; an inline volume can also name a snapshot.
apiVersion: batch/v1
kind: Job
metadata:
  name: read-by-claim
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: busybox:1.37
          command: [sh, -c, "find /data -type f -exec sha256sum {} +"]
          volumeMounts:
            - {name: images, mountPath: /data/train, subPath: train}
            - {name: inline, mountPath: /data/model.bin, subPath: model.bin}
      volumes:
        - name: images
          persistentVolumeClaim: {claimName: imagenet}
        - name: inline
          csi:
            driver: csi.stoker.dev
            volumeAttributes: {dataset: imagenet}
