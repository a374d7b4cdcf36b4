"""A worker's configuration from the Secrets that the operator keeps for its runtime.

They are watched through the API, since a mounted Secret lags by a minute. Plain HTTP does it: the Kubernetes client
would double the worker's memory.
"""

import asyncio
import contextlib
import logging
import os
import ssl
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import msgspec
from yarl import URL

from stoker.api.errors import BadInput
from stoker.cache_worker.config_file import read_config
from stoker.protocol.config import (
    DATASET_KEY,
    RUNTIME_KEY,
    RUNTIME_LABEL,
    DatasetConfig,
    RuntimeConfig,
    WorkerConfig,
    write_config,
)

log = logging.getLogger(__name__)

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WATCH_SECONDS = 120
_RETRY_SECONDS = 2


class _Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class _Secret(msgspec.Struct):
    metadata: _Metadata
    data: dict[str, bytes] = msgspec.field(default_factory=dict)


class _SecretList(msgspec.Struct):
    metadata: _Metadata
    items: list[_Secret]


class _Event(msgspec.Struct):
    type: str
    object: _Secret


async def watch_secrets(namespace: str, runtime: str, saved: Path) -> AsyncIterator[WorkerConfig]:
    """Starts with the value saved before a restart, so that a worker does not need the API server to come back."""
    config = None
    with contextlib.suppress(BadInput):
        config = read_config(saved)
    if config:
        yield config
    server = URL.build(scheme="https", host=os.environ["KUBERNETES_SERVICE_HOST"])
    url = server.with_port(int(os.environ["KUBERNETES_SERVICE_PORT"])) / "api/v1/namespaces" / namespace / "secrets"
    while True:
        try:
            async for secrets in _watch(url.with_query(labelSelector=f"{RUNTIME_LABEL}={runtime}")):
                if (latest := _assemble(secrets)) and latest != config:
                    config = latest
                    write_config(saved, config)
                    yield config
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            log.warning("keeping the last configuration: %s", str(error) or type(error).__name__)
            await asyncio.sleep(_RETRY_SECONDS)


def _assemble(secrets: dict[str, _Secret]) -> WorkerConfig | None:
    """All of it or nothing: leaving out a Dataset that cannot be read would empty its cache."""
    parts = [secrets[name].data for name in sorted(secrets)]
    runtimes = [msgspec.json.decode(part[RUNTIME_KEY], type=RuntimeConfig) for part in parts if RUNTIME_KEY in part]
    datasets = [msgspec.json.decode(part[DATASET_KEY], type=DatasetConfig) for part in parts if DATASET_KEY in part]
    return WorkerConfig(runtime=runtimes[0], datasets=tuple(datasets)) if runtimes else None


async def _watch(url: URL) -> AsyncIterator[dict[str, _Secret]]:
    """One listing and the watch that follows it, which ends by itself in case it has gone silent."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")),
        headers={"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}"},
        timeout=aiohttp.ClientTimeout(total=_WATCH_SECONDS + 10, connect=5),
        read_bufsize=2**21,  # an event is one line, and a Secret can be 1 MiB
        raise_for_status=True,
    ) as http:
        async with http.get(url) as response:
            listing = msgspec.json.decode(await response.read(), type=_SecretList)
        secrets = {secret.metadata.name: secret for secret in listing.items}
        yield secrets
        query = {"watch": 1, "resourceVersion": listing.metadata.resource_version, "timeoutSeconds": _WATCH_SECONDS}
        async with http.get(url.update_query({name: str(value) for name, value in query.items()})) as response:
            async for line in response.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    return
                if event.type == "DELETED":
                    secrets.pop(event.object.metadata.name, None)
                else:
                    secrets[event.object.metadata.name] = event.object
                yield secrets
