"""Which job a pod belongs to. The pods of one job are given one snapshot."""

from collections.abc import Awaitable, Callable
from urllib.parse import quote

from stoker.csi.cluster import Metadata

_MAX_DEPTH = 8
_READABLE = {("batch/v1", "Job"): "jobs", ("apps/v1", "ReplicaSet"): "replicasets"}
"""The owners that the chart lets the plugin read. Any other is a top."""

ReadMetadata = Callable[[str], Awaitable[Metadata | None]]


async def job_of(read: ReadMetadata, namespace: str, pod: str, pod_uid: str) -> str:
    """The uid of the pod's top controller. A Deployment is no job, and each Job of a CronJob is its own.

    If the API server is away this fails, and the pod waits: a guess could give it another snapshot than its job's.
    """
    path, uid, job = f"/api/v1/namespaces/{namespace}/pods/{quote(pod, safe='')}", pod_uid, ""
    for _ in range(_MAX_DEPTH):
        metadata = await read(path)
        owners = metadata.owner_references if metadata and metadata.uid == uid else []
        owner = next((each for each in owners if each.controller), None)
        if not owner or (kind := (owner.api_version, owner.kind)) == ("batch/v1", "CronJob"):
            break
        if kind == ("apps/v1", "Deployment"):
            return ""
        job = uid = owner.uid
        if kind not in _READABLE:
            break
        path = f"/apis/{owner.api_version}/namespaces/{namespace}/{_READABLE[kind]}/{quote(owner.name, safe='')}"
    return job
