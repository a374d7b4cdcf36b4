apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
    # MinIO. With no hostPort, kind picks a free one.
    extraPortMappings: [{containerPort: 30900, listenAddress: 127.0.0.1}]
    kubeadmConfigPatches:
      - |
        kind: InitConfiguration
        nodeRegistration: {name: node1, taints: []}
  - role: worker
    kubeadmConfigPatches:
      - |
        kind: JoinConfiguration
        nodeRegistration: {name: node2}
  - role: worker
    kubeadmConfigPatches:
      - |
        kind: JoinConfiguration
        nodeRegistration: {name: node3}
