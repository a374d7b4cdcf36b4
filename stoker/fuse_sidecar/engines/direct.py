"""The engine that speaks the kernel's protocol itself, for passthrough and to take over a live mount."""

from collections.abc import Iterator

from stoker.api.objects import DIRECTORY, Entry
from stoker.catalog.names import MAX_NAME
from stoker.fuse_sidecar import kernel
from stoker.fuse_sidecar.engines.direct_writable import WritableEngine
from stoker.fuse_sidecar.engines.requests import BODY, Requests
from stoker.fuse_sidecar.filesystem import IO_SIZE, MAX_NODES, STATFS_BLOCK, VALID_SECONDS, FileSystem, mode_of
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.kernel import Op
from stoker.fuse_sidecar.nodes import Node
from stoker.fuse_sidecar.writable import WritableFileSystem

_FILE_FLAGS = kernel.OPEN_NO_FLUSH | kernel.OPEN_KEEP_CACHE
_NO_NODE = bytes(kernel.ENTRY_OUT.size)
_PASSTHROUGH_FLAGS = kernel.OPEN_NO_FLUSH | kernel.OPEN_PASSTHROUGH


async def serve(fs: FileSystem | WritableFileSystem, keeper: KeeperLink) -> None:
    """Returns when the file system is unmounted."""
    await (DirectEngine(fs, keeper) if isinstance(fs, FileSystem) else WritableEngine(fs, keeper)).serve()


class DirectEngine(Requests):
    def __init__(self, fs: FileSystem, keeper: KeeperLink) -> None:
        super().__init__(keeper, fs.meter)
        self._fs = fs
        self._prunable: Iterator[list[int]] = iter(())
        self._crowded_lookups = 0
        self._handlers |= {
            Op.OPEN: self._open,
            Op.RELEASE: self._release,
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
        }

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
        self._fs.files.release(kernel.U64.unpack_from(self._request, BODY)[0])
        self._fail(unique, 0)

    async def _read(self, unique: int, _: int) -> None:
        self._reply(unique, await self._fs.files.read(*kernel.READ_IN.unpack_from(self._request, BODY)))

    async def _lookup(self, unique: int, parent: int) -> None:
        found = await self._fs.lookup(parent, self._name(BODY))
        self._reply(unique, self._entry(*found) if found else kernel.NO_ENTRY_OUT.pack(*self._name_validity()))
        if self._fs.nodes.count > MAX_NODES:
            self._prune()

    def _prune(self) -> None:
        """Left alone, the kernel keeps nodes until the machine runs out of memory; a sidecar has much less."""
        self._crowded_lookups -= 2
        if self._crowded_lookups <= 0:
            if (batch := next(self._prunable, None)) is None:
                self._prunable = self._fs.nodes.batches()
            elif batch:
                kernel.prune(self._device, batch)
                self._crowded_lookups = len(batch)

    def _getattr(self, unique: int, node_id: int) -> None:
        self._reply(unique, kernel.ATTR_OUT.pack(VALID_SECONDS, *self._attributes(self._fs.nodes[node_id])))

    def _forget(self, _: int, node_id: int) -> None:
        self._fs.files.forget(node_id, self._first())

    def _batch_forget(self, *_: int) -> None:
        for node_id, lookups in self._forgotten():
            self._fs.files.forget(node_id, lookups)

    def _opendir(self, unique: int, _: int) -> None:
        flags = kernel.OPEN_KEEP_CACHE | kernel.OPEN_CACHE_DIR if self._fs.listings_may_be_kept else 0
        self._send(kernel.OPEN_REPLY.pack(kernel.OPEN_REPLY.size, 0, unique, unique & ~kernel.RESENT, flags, 0))

    async def _readdirplus(self, unique: int, directory: int) -> None:
        handle, offset, room = kernel.READ_IN.unpack_from(self._request, BODY)
        body = bytearray()
        for node_id, entry in await self._fs.list_dir(directory, handle, offset, sparing=True):
            offset += 1
            name = entry.name.encode()
            header = kernel.DIRENT.pack(_inode(entry), offset, len(name), mode_of(entry.size) >> 12)
            record = (self._entry(node_id, entry) if node_id else _NO_NODE) + header + name + bytes(-len(name) % 8)
            if len(body) + len(record) > room:
                self._fs.files.forget(node_id, 1)
                break
            body += record
        self._reply(unique, body)

    def _statfs(self, unique: int, _: int) -> None:
        blocks, files = self._fs.usage()
        self._reply(unique, kernel.STATFS_OUT.pack(blocks, 0, 0, files, 0, STATFS_BLOCK, MAX_NAME, STATFS_BLOCK))

    async def _getxattr(self, unique: int, node_id: int) -> None:
        room = self._xattr_room()
        self._reply_xattr(unique, room, await self._fs.attribute(node_id, self._name(BODY + kernel.XATTR.size)))


def _inode(entry: Entry | Node) -> int:
    """From the object's id and not the node's, so that it stays the same after the kernel has forgotten the node."""
    return int.from_bytes(entry.id[:8]) >> 1 | 1
