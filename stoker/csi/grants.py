"""What a volume is to show, and which of the node's workers has it."""

import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stoker.api.errors import NotFound, Unavailable
from stoker.csi.cluster import Cluster
from stoker.csi.node import Node
from stoker.csi.owners import job_of
from stoker.csi.volume_request import VolumeRequest
from stoker.protocol.worker_messages import Attach, Attached


class Grant(NamedTuple):
    attach: Attach
    worker_socket: Path
    attached: Attached

    @property
    def mount(self) -> str:
        """The id of a writable mount; empty for one that is not."""
        return self.attach.mount * self.attached.writable


async def grant(request: VolumeRequest, node: Node, cluster: Cluster, may_write: bool) -> Grant:
    # A mount that names its snapshot must not decide that of its job's other mounts.
    job = "" if request.snapshot else await job_of(cluster.metadata, request.namespace, request.pod, request.pod_uid)
    attach = Attach(
        dataset=f"{request.namespace}/{request.dataset}",
        snapshot=request.snapshot,
        job=job,
        reader=f"{request.namespace}/{request.pod}",
        mount=secrets.token_hex(16) * may_write,
    )
    try:
        return Grant(attach, *await node.find_worker(attach))
    except (NotFound, Unavailable) as error:
        obstacle = ""
        with suppress(Unavailable):
            obstacle = await cluster.obstacle(request.namespace, request.dataset)
        raise type(error)(obstacle or str(error)) from None
