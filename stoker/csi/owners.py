"""Which job a pod belongs to. The pods of one job are given one snapshot."""

import asyncio
import http.client
import os
import ssl
from collections.abc import Awaitable, Callable
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

import msgspec

from stoker.api.errors import Unavailable

TIMEOUT = 3.0
_MAX_DEPTH = 8
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_READABLE = {("batch/v1", "Job"): "jobs", ("apps/v1", "ReplicaSet"): "replicasets"}
"""The owners that the chart lets the plugin read. Any other is a top."""


class Owner(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(msgspec.Struct, rename="camel"):
    uid: str
    owner_references: list[Owner] = []


class _Object(msgspec.Struct):
    metadata: Metadata


ReadMetadata = Callable[[str], Awaitable[Metadata | None]]
"""Takes a path of the API. None if the object is gone or may not be read."""


async def job_of(read: ReadMetadata, namespace: str, pod: str, pod_uid: str) -> str:
    """The uid of the pod's top controller. A Deployment is no job, and each Job of a CronJob is its own."""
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


async def read_from_cluster(path: str) -> Metadata | None:
    """With no answer the pod waits for kubelet's next try, as a guess could give it another snapshot than its job's."""
    try:
        return await asyncio.wait_for(asyncio.to_thread(_get, path), TIMEOUT)
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        cause = str(error) or "it timed out"
        raise Unavailable(f"cannot ask the API server which job the pod belongs to: {cause}") from None


def _get(path: str) -> Metadata | None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    context = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}", "Accept": _METADATA_ONLY}
    with closing(http.client.HTTPSConnection(host, port, timeout=TIMEOUT, context=context)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        if response.status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return None
        if response.status != HTTPStatus.OK:
            raise http.client.HTTPException(f"it answered {response.status}")
        return msgspec.json.decode(response.read(), type=_Object).metadata
