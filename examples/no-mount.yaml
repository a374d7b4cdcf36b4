# A Job that reads the Dataset of dataset.yaml with no mount. The operator makes the Secret imagenet-stoker.
apiVersion: batch/v1
kind: Job
metadata:
  name: no-mount
spec:
  template:
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: stoker # any image in which Stoker's package is installed
          command:
            - python
            - -c
            - |
              import fsspec, hashlib
              for file in fsspec.open_files("stoker://imagenet/**"):
                  with file as opened:
                      print(hashlib.sha256(opened.read()).hexdigest(), file.path, sep="  ")
          envFrom:
            - secretRef: {name: imagenet-stoker}
          env:
            # Optional: all pods of the Job then see one snapshot.
            - name: STOKER_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
