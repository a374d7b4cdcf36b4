"""The writable file system that both engines drive. The worker has its state; only cache hits are served here."""

import errno
import logging
import os
import stat
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from stoker.api.errors import AccessDenied, Refusal, VersionGone
from stoker.catalog.names import MAX_NAME
from stoker.fuse_sidecar.cache_view import CacheView
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.meter import Meter
from stoker.fuse_sidecar.nodes import Node
from stoker.fuse_sidecar.reader import Reader
from stoker.fuse_sidecar.reserved import PREFIX, Reserved
from stoker.fuse_sidecar.worker_link import WorkerLink
from stoker.protocol import write_messages as messages
from stoker.protocol.cache_files import BLOCK_SIZE, object_name
from stoker.protocol.channel import Done, Message, Parcel, expect
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.keeper_messages import MAX_WRITERS
from stoker.protocol.write_messages import Attributes

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)

ATTRIBUTE_SECONDS = 1
_SPARE_BUFFERS = 8
_WORTH_A_FILE = 32 * 1024


def name_seconds(attributes: Attributes) -> int:
    """The kernel keeps no file's name and no absence, so each open looks it up in the store."""
    return int(stat.S_ISDIR(attributes.mode))


def is_for_writing(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY


@dataclass(slots=True)
class _Open:
    writers: dict[int, set[int]] = field(default_factory=dict)
    """By handle: the threads that opened it or wrote through it."""
    reader: Reader | None = None
    edition: int = 0

    def changed(self) -> None:
        self.reader, self.edition = None, self.edition + 1


class WritableFileSystem:
    def __init__(self, keeper: KeeperLink, cache: CacheView, engine: str) -> None:
        self.connection = keeper.connection
        self._keeper, self._cache = keeper, cache
        self._worker = WorkerLink(keeper)
        self.meter = Meter(keeper, self._worker)
        self._reserved = Reserved(keeper, self._worker, engine, self.meter)
        self._open: dict[int, _Open] = {}
        self._buffers: list[Descriptor] = []
        self._own = os.geteuid(), os.getegid()

    async def run(self) -> None:
        async def hear(_: Parcel) -> None:
            """An open file keeps its cache file, which may be the last copy of its version."""

        await self._worker.stay_connected(hear, lambda _: self._cache.rescan())

    def owner(self, uid: int, gid: int) -> tuple[int, int]:
        """What to show this caller."""
        return (uid, gid) if self.connection.anyone_writes else self._own

    async def lookup(self, parent: int, name: bytes) -> Attributes:
        return await self._ask(messages.Find(parent, _text(name, errno.ENOENT)), Attributes)

    async def stat(self, node: int) -> Attributes:
        return await self._ask(messages.Stat(node), Attributes)

    def forget(self, lookups: list[tuple[int, int]]) -> None:
        self._worker.notify(messages.Forget(lookups))

    async def make(self, parent: int, name: bytes, mode: int, request: int, target: bytes = b"") -> Attributes:
        return await self._ask(messages.Make(parent, _text(name), mode, request, target=target), Attributes)

    async def create(self, parent: int, name: bytes, mode: int, handle: int, thread: int) -> Attributes:
        made = await self._ask(messages.Make(parent, _text(name), mode, handle, handle), Attributes)
        self._opened(made.node).writers[handle] = {thread}
        return made

    async def remove(self, parent: int, name: bytes, is_directory: bool) -> None:
        await self._ask(messages.Remove(parent, _text(name), is_directory), Done)
        self._names_changed()

    async def rename(self, old: tuple[int, bytes], new: tuple[int, bytes], request: int, again: bool) -> None:
        message = messages.Rename(old[0], _text(old[1]), new[0], _text(new[1]), request, again)
        await self._ask(message, Done, again=replace(message, again=True))
        self._names_changed()

    async def change(self, request: messages.Change) -> Attributes:
        if request.size is None:
            return await self._ask(request, Attributes)
        try:
            return await self._ask(replace(request, mtime_ns=None), Attributes)  # the time is only that of truncating
        finally:
            self._changed(request.node)

    async def open(self, node: int, handle: int, flags: int, thread: int) -> None:
        opened, writes, truncates = self._opened(node), is_for_writing(flags), bool(flags & os.O_TRUNC)
        opened.writers[handle], edition = {thread}, opened.edition
        try:
            reply = await self._call(messages.Open(node, handle, writes, truncates))
            if truncates:
                opened.changed()
            elif isinstance(reply, messages.Stored) and not writes:
                reader = self._reader(opened, edition, reply)
                if reader.whole or not reply.size:
                    self.meter.hits += 1
                else:
                    self.meter.misses += 1
                    if reply.size <= BLOCK_SIZE:  # so that it outlasts a replacement on another node
                        await reader.piece(0)
        except BaseException as error:
            if isinstance(error, Exception):
                await self.release(node, handle)
            else:  # given up, so it may wait no more
                self._forget_handle(node, handle)
                self._worker.notify(messages.Release(node, handle))
            raise

    async def read(self, node: int, offset: int, length: int) -> bytes | bytearray:
        opened, data, failed = self._opened(node), bytearray(), b""
        while left := length - len(data):
            if not (reader := opened.reader):
                edition, wanted = opened.edition, min(left, messages.MAX_INLINE)
                reply = await self._call(messages.Read(node, offset + len(data), wanted))
                if isinstance(reply, messages.Bytes):
                    data += reply.data
                    if len(reply.data) < wanted:
                        break
                    continue
                assert isinstance(reply, messages.Stored)
                if reply.id == failed:
                    raise VersionGone(f"{reply.path} is no longer the version that was opened")
                reader = self._reader(opened, edition, reply)
            try:
                rest = await reader.read(offset + len(data), left)
                return data + rest if data else rest
            except VersionGone:  # perhaps only renamed or removed by this mount
                opened.reader, failed = None, reader.id
        return data

    async def read_link(self, node: int) -> bytes:
        return (await self._ask(messages.ReadLink(node), messages.Bytes)).data

    async def write(self, node: int, handle: int, offset: int, data: bytes | memoryview, thread: int) -> None:
        """It has taken `data` by the time it first waits."""
        writers = self._opened(node).writers.get(handle)
        if writers and thread and len(writers) < MAX_WRITERS:
            writers.add(thread)
        buffer = None
        try:
            if len(data) < _WORTH_A_FILE:
                await self._ask(messages.Write(node, offset, data=bytes(data)), Done)
            else:
                buffer = self._buffers.pop() if self._buffers else Descriptor(os.memfd_create("stoker-write"))
                if os.pwrite(buffer.fd, data, 0) != len(data):
                    raise Refusal(errno.ENOMEM)
                await self._ask(messages.Write(node, offset, len(data)), Done, file=buffer)
        finally:
            self._changed(node)
        if buffer and len(self._buffers) < _SPARE_BUFFERS:
            self._buffers.append(buffer)

    async def close(self, node: int, handle: int, thread: int) -> None:
        """Each copy of a descriptor has its own close. That of a process which only inherited it publishes nothing."""
        writers = self._opened(node).writers.get(handle, set())
        is_foreign = thread and writers and writers.isdisjoint((0, thread))
        if not is_foreign or not await self._keeper.is_bystander(thread, list(writers)):
            await self._ask(messages.Flush(node, is_sync=False), Done)

    async def sync(self, node: int) -> None:
        await self._ask(messages.Flush(node, is_sync=True), Done)

    async def release(self, node: int, handle: int) -> None:
        """Of a directory too."""
        self._forget_handle(node, handle)
        await self._ask(messages.Release(node, handle), Done)

    async def list_dir(self, node: int, handle: int, offset: int) -> list[messages.Child]:
        """Some entries from `offset` on, where the dots are the first two."""
        page = await self._ask(messages.ReadDirectory(node, handle, max(offset - 2, 0)), messages.Children)
        return [*(messages.Child(name, stat.S_IFDIR) for name in (".", "..")[offset:]), *page.children]

    async def space(self) -> messages.Space:
        return await self._ask(messages.AskSpace(), messages.Space)

    async def attribute(self, node: int, name: bytes) -> bytes:
        if not name.startswith(PREFIX):
            raise Refusal(errno.ENODATA)
        path = b"" if node == messages.ROOT else (await self._ask(messages.AskPath(node), messages.Bytes)).data
        return await self._reserved.value(path.decode(), name)

    def _opened(self, node: int) -> _Open:
        return self._open.get(node) or self._open.setdefault(node, _Open())

    def _forget_handle(self, node: int, handle: int) -> None:
        if opened := self._open.get(node):
            opened.writers.pop(handle, None)
            if not opened.writers:
                del self._open[node]

    def _changed(self, node: int) -> None:
        if opened := self._open.get(node):
            opened.changed()

    def _names_changed(self) -> None:
        """A reader that may have to fetch would ask the store in vain, if it was its file."""
        for opened in self._open.values():
            if opened.reader and not opened.reader.whole:
                opened.changed()

    def _reader(self, opened: _Open, edition: int, stored: messages.Stored) -> Reader:
        """It is kept, unless a write has overtaken the worker's answer."""
        if opened.reader and opened.reader.id == stored.id:
            return opened.reader
        whole = self._cache.open(object_name(stored.id), stored.size)
        reader = Reader(Node(stored.path, stored.size, 0, stored.id), self._worker, self._cache, self.meter, whole)
        if opened.edition == edition:
            opened.reader = reader
        return reader

    async def _call(self, message: Message, file: Descriptor | None = None, again: Message | None = None) -> Message:
        try:
            reply = (await self._worker.call(message, file=file, again=again)).message
        except AccessDenied as error:
            log.warning("%s", error)
            raise Refusal(errno.EACCES) from None
        if isinstance(reply, messages.Refused):
            raise Refusal(reply.errno)
        return reply

    async def _ask(
        self, message: Message, kind: type[M], file: Descriptor | None = None, again: Message | None = None
    ) -> M:
        return expect(Parcel(await self._call(message, file, again)), kind)


def _text(name: bytes, if_not_text: int = errno.EILSEQ) -> str:
    if len(name) > MAX_NAME:
        raise Refusal(errno.ENAMETOOLONG)
    try:
        return name.decode()
    except UnicodeDecodeError:
        raise Refusal(if_not_text) from None
