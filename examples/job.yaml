# A Job that reads every file of the Dataset `imagenet`. The annotation is all that Stoker needs.
apiVersion: batch/v1
kind: Job
metadata:
  name: read-imagenet
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        stoker.dev/datasets: imagenet:/data
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: busybox:1.37
          command: [sh, -c, "find /data -type f -exec sha256sum {} +"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
