"""Run the CSI node plugin, which is the keeper of every mount on its node."""

import argparse
import asyncio
from pathlib import Path

import grpc

from stoker.api.names import CSI_DRIVER
from stoker.csi.memory_tiers import MemoryTiers
from stoker.csi.node import Node
from stoker.csi.owners import ReadMetadata, read_from_cluster
from stoker.csi.records import Records
from stoker.csi.services import csi_services, registration_service
from stoker.csi.volumes import Volumes
from stoker.protocol import process

_GRACE_SECONDS = 1


async def serve(node: Node, kubelet_dir: Path, ready_file: Path, read_metadata: ReadMetadata) -> None:
    plugin_dir = kubelet_dir / "plugins" / CSI_DRIVER
    volumes = Volumes(node, Records(plugin_dir / "mounts"), read_metadata)
    volumes.recover()

    ready_file.unlink(missing_ok=True)
    registered = asyncio.Event()
    endpoint = plugin_dir / "csi.sock"
    # kubelet dials the endpoint as soon as it sees the second socket.
    servers = [
        await _listen(endpoint, csi_services(volumes, node.name, kubelet_dir / "pods")),
        await _listen(
            kubelet_dir / "plugins_registry" / f"{CSI_DRIVER}-reg.sock", [registration_service(endpoint, registered)]
        ),
    ]
    try:
        await registered.wait()
        ready_file.touch()
        await MemoryTiers(node).run()
    finally:
        for server in reversed(servers):
            await server.stop(_GRACE_SECONDS)
        volumes.close()


async def _listen(socket: Path, services: list[grpc.GenericRpcHandler]) -> grpc.aio.Server:
    socket.unlink(missing_ok=True)
    server = grpc.aio.server(handlers=services)
    server.add_insecure_port(f"unix://{socket}")
    await server.start()
    return server


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stoker.csi", description=__doc__)
    parser.add_argument("--node", required=True, help="the node's name")
    parser.add_argument("--node-root", required=True, type=Path, help="where the node's root is mounted")
    parser.add_argument("--kubelet-dir", required=True, type=Path, help="kubelet's root, here and on the node")
    parser.add_argument("--ready-file", required=True, type=Path, help="made once kubelet has accepted the plugin")
    arguments = parser.parse_args()
    node = Node(arguments.node, arguments.node_root)
    process.run("node-plugin", serve(node, arguments.kubelet_dir, arguments.ready_file, read_from_cluster))


if __name__ == "__main__":
    main()
