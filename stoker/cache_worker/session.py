"""The worker's end of one mount's connection. What arrives after `Attach` comes from an untrusted server."""

import asyncio
import os
import socket
from collections.abc import Callable

from stoker.api.errors import BadInput, StokerError, VersionGone
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.gate import Urgency
from stoker.cache_worker.requested_preload import RequestedPreload
from stoker.cache_worker.snapshot import Snapshot
from stoker.cache_worker.sparse import write_all
from stoker.catalog.tree import File
from stoker.protocol import worker_messages as messages
from stoker.protocol.cache_files import block_count, block_length
from stoker.protocol.channel import Channel, Message, Parcel, refuse
from stoker.protocol.descriptor import Descriptor

MAX_PRELOADS = 16


class Session:
    dataset: Dataset
    snapshot: Snapshot

    def __init__(self, sock: socket.socket, find_dataset: Callable[[str], Dataset]) -> None:
        self._find_dataset = find_dataset
        self._attached = False
        self._evicted: list[bytes] = []
        self._preloads: dict[tuple[str, str], RequestedPreload] = {}
        self._watch: asyncio.Task[None] | None = None
        self._channel = Channel(sock, messages.ToWorker, self._handle)
        self._channel.closed.add_done_callback(lambda _: self._closed())

    @property
    def preloading(self) -> bool:
        return any(not preload.task.done() for preload in self._preloads.values())

    def evicted(self, object_id: bytes) -> None:
        if not self._evicted:
            asyncio.get_running_loop().call_soon(self._send_evicted)
        self._evicted.append(object_id)

    def dismiss(self) -> None:
        self._channel.notify(messages.Evicted([], everything=True))
        self._channel.close()

    async def _handle(self, parcel: Parcel) -> Parcel | Message | None:
        message = parcel.message
        if not self._attached:
            return await self._attach(message) if isinstance(message, messages.Attach) else await refuse(parcel)
        match message:
            case messages.Fetch():
                return await self._fetch(message)
            case messages.Reading():
                file = await self._file(message)
                self.dataset.filler.read_ahead(self.snapshot, file, message.block)
                self.dataset.cache.find(file, message.block)  # counts as a use
            case messages.Opened(ids):
                for object_id in ids:
                    self.dataset.cache.touch(object_id)
            case messages.Lookup(path):
                return messages.Found(await self.snapshot.lookup(path))
            case messages.ListDir(path, after, skip):
                return messages.Listing(await self.snapshot.list_dir(path, after, skip))
            case messages.Hello(protocol):
                _check_protocol(protocol)
                self.dataset.mounts.add(self)
                self._watch = self._watch or asyncio.ensure_future(self._look_after())
                return messages.Serving(self.snapshot.id)
            case messages.AskStatus():
                tiers = self.dataset.cache.tiers
                size, used = sum(tier.size for tier in tiers), sum(tier.used for tier in tiers)
                return messages.Status(self.dataset.status(self.snapshot), size, used, os.getpid())
            case messages.Preload(path, token):
                return messages.Preloading(self._preload(path, token).poll())
            case _:
                await refuse(parcel)
        return None

    async def _attach(self, attach: messages.Attach) -> messages.Attached:
        _check_protocol(attach.protocol)
        dataset = self._find_dataset(attach.dataset)
        self.dataset, self.snapshot, self._attached = dataset, await dataset.snapshot(attach.snapshot), True
        return messages.Attached(self.snapshot.id, [shelf.directory for shelf in dataset.cache.shelves])

    async def _file(self, request: messages.Fetch | messages.Reading) -> File:
        """Sizes and versions come from the catalog, never from the server."""
        file = await self.snapshot.file(request.path)
        if not file or file.id != request.id:
            raise VersionGone(f"{request.path} is no longer the version that was opened")
        if request.block >= block_count(file.stored.size):
            raise BadInput(f"{request.path} has no block {request.block}")
        return file

    async def _fetch(self, request: messages.Fetch) -> Parcel | messages.Located:
        file, filler = await self._file(request), self.dataset.filler
        if request.in_memory:
            return _in_memory(await filler.get_bytes(self.snapshot, file, request.block))
        filler.read_ahead(self.snapshot, file, request.block)
        self.dataset.note_miss(self.snapshot, file, block_length(file.stored.size, request.block))
        found = await filler.get(self.snapshot, file, request.block, Urgency.DEMAND)
        return _in_memory(found) if isinstance(found, bytes) else found

    def _preload(self, path: str, token: str) -> RequestedPreload:
        if (path, token) not in self._preloads:
            if sum(not each.task.done() for each in self._preloads.values()) >= MAX_PRELOADS:
                raise StokerError(f"this mount already has {MAX_PRELOADS} preloads running")
            self._preloads[path, token] = RequestedPreload(self.dataset.filler, self.snapshot, path)
        return self._preloads[path, token]

    async def _look_after(self) -> None:
        announced = False
        while True:
            if not announced and self.snapshot.sealed.is_set():
                self._channel.notify(messages.Sealed(self.snapshot.id))
                announced = True
            for key in [key for key, preload in self._preloads.items() if preload.abandoned]:
                self._preloads.pop(key).task.cancel()
            await asyncio.sleep(1 if announced else 0.1)

    def _send_evicted(self) -> None:
        ids, self._evicted = self._evicted, []
        for start in range(0, len(ids), messages.MAX_IDS):
            self._channel.notify(messages.Evicted(ids[start : start + messages.MAX_IDS]))

    def _closed(self) -> None:
        for task in (self._watch, *(preload.task for preload in self._preloads.values())):
            if task:
                task.cancel()
        if self._attached:
            self.dataset.mounts.discard(self)


def _check_protocol(theirs: int) -> None:
    if theirs != messages.PROTOCOL:
        raise StokerError(f"the worker speaks protocol {messages.PROTOCOL}, not {theirs}")


def _in_memory(data: bytes) -> Parcel:
    file = Descriptor(os.memfd_create("stoker-block"))
    write_all(file.fd, data, 0)
    return Parcel(messages.InMemory(), [file])
