"""The engine that speaks the kernel's protocol itself, for passthrough and to take over a live mount.

One thread reads requests and runs each handler right away. Only a handler that has to wait becomes a task, so a hit
costs one read, one write and a few table look-ups.
"""

import asyncio
import errno
import os
from collections.abc import Callable, Coroutine
from typing import Any

from stoker.api.errors import Refusal
from stoker.api.objects import DIRECTORY, Entry
from stoker.catalog.names import MAX_NAME
from stoker.fuse_sidecar import kernel
from stoker.fuse_sidecar.filesystem import IO_SIZE, STATFS_BLOCK, VALID_SECONDS, FileSystem, errno_for, mode_of
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.kernel import IN_HEADER, OUT_HEADER, Op
from stoker.fuse_sidecar.nodes import Node

_BODY = IN_HEADER.size
_BURST = 256
"""Requests taken in a row before the worker's replies get their turn."""
_FILE_FLAGS = kernel.OPEN_NO_FLUSH | kernel.OPEN_KEEP_CACHE
_PASSTHROUGH_FLAGS = kernel.OPEN_NO_FLUSH | kernel.OPEN_PASSTHROUGH

Waiting = Coroutine[Any, Any, None]


async def serve(fs: FileSystem, keeper: KeeperLink) -> None:
    """Returns when the file system is unmounted."""
    device, loop = keeper.device.fd, asyncio.get_running_loop()
    engine = DirectEngine(fs, device)
    os.set_blocking(device, False)
    if keeper.connection.resend:
        kernel.resend(device)
    loop.add_reader(device, engine.take_requests)
    try:
        await engine.unmounted.wait()
    finally:
        loop.remove_reader(device)


class DirectEngine:
    def __init__(self, fs: FileSystem, device: int) -> None:
        self._fs = fs
        self._device = device
        # Touched and then reused: being killed while the kernel faults a buffer in would lose the request for good.
        self._request = bytearray(b"\1") * kernel.REQUEST_BUFFER
        self._waiting: set[asyncio.Task[None]] = set()
        self.unmounted = asyncio.Event()
        # A handler must read what it needs of the request before it first waits.
        self._handlers: dict[int, Callable[[int, int], Waiting | None]] = {
            Op.OPEN: self._open,
            Op.RELEASE: self._release,
            Op.IOCTL: lambda unique, _: self._fail(unique, errno.ENOTTY),
            Op.READ: self._read,
            Op.LOOKUP: self._lookup,
            Op.GETATTR: self._getattr,
            Op.FORGET: self._forget,
            Op.BATCH_FORGET: self._batch_forget,
            Op.OPENDIR: self._opendir,
            Op.READDIRPLUS: self._readdirplus,
            Op.RELEASEDIR: lambda unique, _: self._reply(unique),
            Op.STATFS: self._statfs,
            Op.GETXATTR: self._getxattr,
            Op.LISTXATTR: lambda unique, _: self._reply_xattr(unique, self._xattr_room(), b""),
            Op.DESTROY: lambda unique, _: self._reply(unique),
            Op.INTERRUPT: lambda *_: None,
        }

    def take_requests(self) -> None:
        buffers = [self._request]
        for _ in range(_BURST):
            try:
                if not os.readv(self._device, buffers):
                    return self.unmounted.set()
            except (BlockingIOError, FileNotFoundError):
                return None
            except OSError as error:
                if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                    raise
                return self.unmounted.set()
            _, opcode, unique, node_id = IN_HEADER.unpack_from(self._request)
            try:
                handler = self._handlers.get(opcode)
                if handler is None:
                    self._fail(unique, errno.ENOSYS)
                elif running := handler(unique, node_id):
                    self._carry_on(running, running.send(None), opcode, unique)
            except StopIteration:
                pass
            except Exception as error:
                self._fail(unique, errno_for(error, Op(opcode).name))
        return None

    def _carry_on(self, running: Waiting, awaited: "asyncio.Future[Any] | None", opcode: int, unique: int) -> None:
        """Give the rest of a handler that has begun to wait to a task, as Python 3.12's eager tasks do."""

        def finished(task: asyncio.Task[None]) -> None:
            self._waiting.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._fail(unique, errno_for(error, Op(opcode).name))

        def resume(_: object = None) -> None:
            task = asyncio.get_running_loop().create_task(running)
            self._waiting.add(task)
            task.add_done_callback(finished)

        if awaited is None:
            resume()
        else:
            awaited._asyncio_future_blocking = False
            awaited.add_done_callback(resume)

    def _send(self, *parts: bytes | bytearray) -> None:
        try:
            os.writev(self._device, parts)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # nobody waits for the answer any more
                raise

    def _reply(self, unique: int, body: bytes | bytearray = b"") -> None:
        self._send(OUT_HEADER.pack(OUT_HEADER.size + len(body), 0, unique), body)

    def _fail(self, unique: int, number: int) -> None:
        self._send(OUT_HEADER.pack(OUT_HEADER.size, -number, unique))

    def _name(self, start: int) -> bytes:
        return bytes(self._request[start : self._request.index(0, start)])

    def _attributes(self, entry: Entry | Node) -> tuple[int, ...]:
        seconds, nanoseconds = divmod(entry.mtime_ns, 1_000_000_000)
        size = 0 if entry.size == DIRECTORY else entry.size
        times = (seconds, seconds, seconds, nanoseconds, nanoseconds, nanoseconds)
        owner = (self._fs.uid, self._fs.gid)
        # One link on a directory tells `find` that the number of subdirectories is not known.
        return (_inode(entry), size, -(-size // 512), *times, mode_of(entry.size), 1, *owner, 0, IO_SIZE, 0)

    def _entry(self, node_id: int, entry: Entry) -> bytes:
        seconds, nanoseconds = self._name_validity()
        return kernel.ENTRY_OUT.pack(node_id, seconds, VALID_SECONDS, nanoseconds, *self._attributes(entry))

    def _name_validity(self) -> tuple[int, int]:
        return divmod(int(self._fs.name_seconds * 1_000_000_000), 1_000_000_000)

    async def _open(self, unique: int, node_id: int) -> None:
        handle = unique & ~kernel.RESENT
        backing_id = await self._fs.files.open(node_id, handle)
        flags = _PASSTHROUGH_FLAGS if backing_id else _FILE_FLAGS
        self._send(kernel.OPEN_REPLY.pack(kernel.OPEN_REPLY.size, 0, unique, handle, flags, backing_id))

    def _release(self, unique: int, _: int) -> None:
        self._fs.files.release(kernel.U64.unpack_from(self._request, _BODY)[0])
        self._fail(unique, 0)

    async def _read(self, unique: int, _: int) -> None:
        self._reply(unique, await self._fs.files.read(*kernel.READ_IN.unpack_from(self._request, _BODY)))

    async def _lookup(self, unique: int, parent: int) -> None:
        found = await self._fs.lookup(parent, self._name(_BODY))
        self._reply(unique, self._entry(*found) if found else kernel.NO_ENTRY_OUT.pack(*self._name_validity()))

    def _getattr(self, unique: int, node_id: int) -> None:
        self._reply(unique, kernel.ATTR_OUT.pack(VALID_SECONDS, *self._attributes(self._fs.nodes[node_id])))

    def _forget(self, _: int, node_id: int) -> None:
        self._fs.files.forget(node_id, kernel.U64.unpack_from(self._request, _BODY)[0])

    def _batch_forget(self, *_: int) -> None:
        (count,) = kernel.U32.unpack_from(self._request, _BODY)
        start = _BODY + 8
        for node_id, lookups in kernel.FORGET_ONE.iter_unpack(self._request[start : start + 16 * count]):
            self._fs.files.forget(node_id, lookups)

    def _opendir(self, unique: int, _: int) -> None:
        flags = kernel.OPEN_KEEP_CACHE | kernel.OPEN_CACHE_DIR if self._fs.listings_may_be_kept else 0
        self._send(kernel.OPEN_REPLY.pack(kernel.OPEN_REPLY.size, 0, unique, unique & ~kernel.RESENT, flags, 0))

    async def _readdirplus(self, unique: int, directory: int) -> None:
        handle, offset, room = kernel.READ_IN.unpack_from(self._request, _BODY)
        body = bytearray()
        for node_id, entry in await self._fs.list_dir(directory, handle, offset):
            offset += 1
            name = entry.name.encode()
            header = kernel.DIRENT.pack(_inode(entry), offset, len(name), mode_of(entry.size) >> 12)
            record = self._entry(node_id, entry) + header + name + bytes(-len(name) % 8)
            if len(body) + len(record) > room:
                self._fs.files.forget(node_id, 1)
                break
            body += record
        self._reply(unique, body)

    def _statfs(self, unique: int, _: int) -> None:
        blocks, files = self._fs.usage()
        self._reply(unique, kernel.STATFS_OUT.pack(blocks, 0, 0, files, 0, STATFS_BLOCK, MAX_NAME, STATFS_BLOCK))

    def _xattr_room(self) -> int:
        return int(kernel.XATTR.unpack_from(self._request, _BODY)[0])

    async def _getxattr(self, unique: int, node_id: int) -> None:
        room = self._xattr_room()
        self._reply_xattr(unique, room, await self._fs.attribute(node_id, self._name(_BODY + kernel.XATTR.size)))

    def _reply_xattr(self, unique: int, room: int, value: bytes) -> None:
        if room and len(value) > room:
            raise Refusal(errno.ERANGE)
        self._reply(unique, value if room else kernel.XATTR.pack(len(value)))


def _inode(entry: Entry | Node) -> int:
    """From the object's id and not the node's, so that it stays the same after the kernel has forgotten the node."""
    return int.from_bytes(entry.id[:8]) >> 1 | 1
