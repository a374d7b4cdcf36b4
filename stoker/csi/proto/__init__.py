"""The parts of kubelet's two gRPC protocols that the plugin speaks. After editing one, from the repository's root:

python -m grpc_tools.protoc -I . --python_out . --pyi_out . stoker/csi/proto/*.proto
"""
