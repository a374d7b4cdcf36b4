"""Following objects in the API server. Plain HTTP does it: the Kubernetes client would double the worker's memory."""

import asyncio
import logging
import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

log = logging.getLogger(__name__)

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_WATCH_SECONDS = 120
_RETRY_SECONDS = 2


class Metadata(msgspec.Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    labels: dict[str, str] = {}


class Object(msgspec.Struct):
    metadata: Metadata


class _List(Object):
    items: list[msgspec.Raw]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


T = TypeVar("T", bound=Object)


async def watch(path: str, selector: str, kind: type[T], on_change: Callable[[list[T]], None]) -> None:
    """For ever. While the API server is away, nothing changes."""
    server = URL.build(scheme="https", host=os.environ["KUBERNETES_SERVICE_HOST"])
    url = (server.with_port(int(os.environ["KUBERNETES_SERVICE_PORT"])) / path).with_query(labelSelector=selector)
    while True:
        try:
            await _watch_once(url, kind, on_change)
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            log.warning("keeping the last configuration: %s", str(error) or type(error).__name__)
            await asyncio.sleep(_RETRY_SECONDS)


async def _watch_once(url: URL, kind: type[T], on_change: Callable[[list[T]], None]) -> None:
    """One listing and the watch that follows it, which ends by itself in case it has gone silent."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")),
        headers={"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text().strip()}"},
        timeout=aiohttp.ClientTimeout(total=_WATCH_SECONDS + 10, connect=5),
        read_bufsize=2**21,  # an event is one line, and a Secret can be 1 MiB
        raise_for_status=True,
    ) as http:
        async with http.get(url) as response:
            listing = msgspec.json.decode(await response.read(), type=_List)
        objects = {each.metadata.name: each for each in (msgspec.json.decode(raw, type=kind) for raw in listing.items)}
        on_change(list(objects.values()))
        query = {"watch": 1, "resourceVersion": listing.metadata.resource_version, "timeoutSeconds": _WATCH_SECONDS}
        async with http.get(url.update_query({name: str(value) for name, value in query.items()})) as response:
            async for line in response.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":
                    return
                changed = msgspec.json.decode(event.object, type=kind)
                objects[changed.metadata.name] = changed
                if event.type == "DELETED":
                    del objects[changed.metadata.name]
                on_change(list(objects.values()))
