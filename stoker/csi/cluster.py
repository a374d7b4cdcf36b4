"""The little that the plugin asks of the API server. Plain HTTP does it, as every node runs a plugin."""

import asyncio
import http.client
import os
import ssl
from contextlib import closing
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from stoker.api.errors import Unavailable
from stoker.api.names import API_VERSION

TIMEOUT = 3.0
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WHOLE = "application/json"
_METADATA_ONLY = f"{_WHOLE};as=PartialObjectMetadata;g=meta.k8s.io;v=v1"

T = TypeVar("T")


class Pod(NamedTuple):
    namespace: str
    name: str
    uid: str


class Owner(msgspec.Struct, rename="camel"):
    api_version: str
    kind: str
    name: str
    uid: str
    controller: bool = False


class Metadata(msgspec.Struct, rename="camel"):
    uid: str
    owner_references: list[Owner] = []
    deletion_timestamp: str | None = None


class _Object(msgspec.Struct):
    metadata: Metadata


class _Condition(msgspec.Struct):
    type: str
    status: str
    message: str


class _Status(msgspec.Struct):
    conditions: list[_Condition] = []


class _Dataset(msgspec.Struct):
    status: _Status = msgspec.field(default_factory=_Status)


class Cluster:
    """Each call raises Unavailable if the API server gives no answer."""

    def __init__(self, own_daemon_set: str) -> None:
        self._own_namespace, _, self._own_name = own_daemon_set.partition("/")

    async def metadata(self, path: str) -> Metadata | None:
        """None if the object is gone or may not be read."""
        found = await _read(path, _Object, _METADATA_ONLY)
        return found.metadata if found else None

    async def obstacle(self, namespace: str, name: str) -> str:
        """Why the operator thinks that this Dataset cannot be read; empty if it knows no reason."""
        dataset = await _read(f"/apis/{API_VERSION}/namespaces/{namespace}/datasets/{name}", _Dataset, _WHOLE)
        if not dataset:
            return f"there is no Dataset {name!r} in namespace {namespace!r}"
        causes = [each.message for each in dataset.status.conditions if (each.type, each.status) == ("Ready", "False")]
        return f"Dataset {name} is not ready: {causes[0]}" if causes else ""

    async def is_uninstalled(self) -> bool:
        ours = await self.metadata(f"/apis/apps/v1/namespaces/{self._own_namespace}/daemonsets/{self._own_name}")
        return not ours or bool(ours.deletion_timestamp)

    async def is_past_its_end(self, pod: Pod) -> bool:
        """Whether it is deleted, and its grace period is over."""
        found = await self.metadata(f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}")
        if not found or found.uid != pod.uid:
            return True
        return bool(found.deletion_timestamp and datetime.fromisoformat(found.deletion_timestamp) <= datetime.now(UTC))

    async def warn(self, pod: Pod, reason: str, message: str) -> None:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        event = {
            "metadata": {"generateName": f"{pod.name[:200].rstrip('.-')}-"},
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **pod._asdict()},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "source": {"component": "stoker-node-plugin"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        await _read(f"/api/v1/namespaces/{pod.namespace}/events", _Object, _WHOLE, posted=msgspec.json.encode(event))


async def _read(path: str, kind: type[T], accept: str, posted: bytes | None = None) -> T | None:
    try:
        body = await asyncio.wait_for(asyncio.to_thread(_request, path, accept, posted), TIMEOUT)
        return msgspec.json.decode(body, type=kind) if body else None
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        raise Unavailable(f"cannot ask the API server: {str(error) or 'it timed out'}") from None


def _request(path: str, accept: str, posted: bytes | None) -> bytes | None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    context = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    headers = {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}", "Accept": accept}
    with closing(http.client.HTTPSConnection(host, port, timeout=TIMEOUT, context=context)) as connection:
        connection.request("POST" if posted else "GET", path, posted, headers | {"Content-Type": _WHOLE})
        response = connection.getresponse()
        if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return None
        if response.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
            raise http.client.HTTPException(f"it answered {response.status}")
        return response.read()
