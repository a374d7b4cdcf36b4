# The keys and the node port are the ones that common.sh gives to the tests.
apiVersion: v1
kind: Namespace
metadata: {name: minio}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: minio, namespace: minio}
spec:
  selector:
    matchLabels: {app: minio}
  template:
    metadata:
      labels: {app: minio}
    spec:
      nodeName: node1
      enableServiceLinks: false # MinIO would read MINIO_PORT and the like as its own settings
      containers:
        - name: minio
          image: localhost/minio:dev
          imagePullPolicy: Never
          command: [minio, server, /data]
          env:
            - {name: HOME, value: /tmp}
            - {name: MINIO_ROOT_USER, value: stoker-test}
            - {name: MINIO_ROOT_PASSWORD, value: stoker-test-secret}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
          volumeMounts: [{name: data, mountPath: /data}]
          startupProbe:
            httpGet: {path: /minio/health/cluster, port: 9000}
            periodSeconds: 1
            failureThreshold: 120
      volumes: [{name: data, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: minio, namespace: minio}
spec:
  type: NodePort
  selector: {app: minio}
  ports: [{port: 9000, nodePort: 30900}]
