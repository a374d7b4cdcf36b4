"""The direct engine's handlers for a writable mount."""

import errno
import os
import stat
from collections.abc import Awaitable

from stoker.api.errors import Refusal
from stoker.catalog.names import MAX_NAME
from stoker.fuse_sidecar import kernel
from stoker.fuse_sidecar.engines.requests import BODY, Requests
from stoker.fuse_sidecar.filesystem import STATFS_BLOCK
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.kernel import RESENT, Op
from stoker.fuse_sidecar.writable import ATTRIBUTE_SECONDS, WritableFileSystem, is_for_writing, name_seconds
from stoker.protocol.write_messages import MAX_WRITE, Attributes, Change

_UNKNOWN_INODE = 0xFFFFFFFF
_SECOND = 1_000_000_000


class WritableEngine(Requests):
    def __init__(self, fs: WritableFileSystem, keeper: KeeperLink) -> None:
        super().__init__(keeper, fs.meter)
        self._fs = fs
        self._handlers |= {
            Op.LOOKUP: lambda unique, node: self._entry(unique, fs.lookup(node, self._name(BODY))),
            Op.GETATTR: lambda unique, node: self._attributes(unique, fs.stat(node)),
            Op.SETATTR: lambda unique, node: self._attributes(unique, fs.change(self._change(node))),
            Op.FORGET: lambda _, node: fs.forget([(node, self._first())]),
            Op.BATCH_FORGET: lambda *_: self._batch_forget(),
            Op.CREATE: self._create,
            Op.MKNOD: lambda unique, node: self._make(unique, node, kernel.CREATE_IN.size, 0),
            Op.MKDIR: lambda unique, node: self._make(unique, node, kernel.MKDIR_IN.size, stat.S_IFDIR),
            Op.SYMLINK: self._symlink,
            Op.LINK: lambda unique, _: self._fail(unique, errno.EPERM),
            Op.READLINK: lambda unique, node: self._answer(unique, fs.read_link(node)),
            Op.UNLINK: lambda unique, node: self._answer(unique, fs.remove(node, self._name(BODY), False)),
            Op.RMDIR: lambda unique, node: self._answer(unique, fs.remove(node, self._name(BODY), True)),
            Op.RENAME: lambda unique, node: self._rename(unique, node, kernel.U64.size),
            Op.RENAME2: lambda unique, node: self._rename(unique, node, kernel.RENAME2_IN.size),
            Op.OPEN: self._open,
            Op.READ: lambda unique, node: self._answer(unique, fs.read(node, *self._span()[1:])),
            Op.WRITE: self._write,
            Op.FLUSH: lambda unique, node: self._answer(unique, fs.close(node, self._first(), self._thread())),
            Op.FSYNC: lambda unique, node: self._answer(unique, fs.sync(node)),
            Op.RELEASE: lambda unique, node: self._answer(unique, fs.release(node, self._first())),
            Op.OPENDIR: lambda unique, _: self._reply(unique, kernel.OPEN_OUT.pack(unique & ~RESENT, 0)),
            Op.READDIR: self._readdir,
            Op.RELEASEDIR: lambda unique, node: self._answer(unique, fs.release(node, self._first())),
            Op.STATFS: self._statfs,
            Op.GETXATTR: self._getxattr,
        }

    def _span(self) -> tuple[int, int, int]:
        return kernel.READ_IN.unpack_from(self._request, BODY)

    def _owner(self) -> tuple[int, int]:
        return self._fs.owner(*kernel.CALLER.unpack_from(self._request)[:2])

    def _two_names(self, start: int) -> tuple[bytes, bytes]:
        return (first := self._name(start)), self._name(start + len(first) + 1)

    async def _answer(self, unique: int, work: Awaitable[bytes | bytearray | None]) -> None:
        self._reply(unique, await work or b"")

    async def _attributes(self, unique: int, work: Awaitable[Attributes]) -> None:
        owner = self._owner()
        self._reply(unique, kernel.ATTR_OUT.pack(ATTRIBUTE_SECONDS, *_fields(await work, owner)))

    async def _entry(self, unique: int, work: Awaitable[Attributes], more: bytes = b"") -> None:
        owner = self._owner()
        found = await work
        entry = kernel.ENTRY_OUT.pack(found.node, name_seconds(found), ATTRIBUTE_SECONDS, 0, *_fields(found, owner))
        self._reply(unique, entry + more)

    def _batch_forget(self) -> None:
        forgotten = list(self._forgotten())
        for start in range(0, len(forgotten), 4096):
            self._fs.forget(forgotten[start : start + 4096])

    def _change(self, node: int) -> Change:
        given, size, seconds, nanoseconds, mode = kernel.SETATTR_IN.unpack_from(self._request, BODY)
        return Change(
            node,
            size if given & kernel.SET_SIZE else None,
            mode if given & kernel.SET_MODE else None,
            max(min(seconds, 2**32), -(2**32)) * _SECOND + nanoseconds if given & kernel.SET_MTIME else None,
            bool(given & kernel.SET_HANDLE),
        )

    async def _create(self, unique: int, parent: int) -> None:
        (flags, mode), handle = kernel.CREATE_IN.unpack_from(self._request, BODY), unique & ~RESENT
        made = self._fs.create(parent, self._name(BODY + kernel.CREATE_IN.size), mode, handle, self._thread())
        await self._entry(unique, made, self._opened(handle, flags | os.O_CREAT))

    async def _make(self, unique: int, parent: int, name_at: int, kind: int) -> None:
        mode = kernel.U32.unpack_from(self._request, BODY)[0] | kind
        await self._entry(unique, self._fs.make(parent, self._name(BODY + name_at), mode, unique & ~RESENT))

    async def _symlink(self, unique: int, parent: int) -> None:
        name, target = self._two_names(BODY)
        await self._entry(unique, self._fs.make(parent, name, stat.S_IFLNK | 0o777, unique & ~RESENT, target))

    async def _rename(self, unique: int, parent: int, names_at: int) -> None:
        new_parent, flags = kernel.RENAME2_IN.unpack_from(self._request, BODY)
        if names_at == kernel.RENAME2_IN.size and flags & ~kernel.RENAME_NOREPLACE:  # which the kernel has seen to
            raise Refusal(errno.EINVAL)
        old, new = self._two_names(BODY + names_at)
        await self._fs.rename((parent, old), (new_parent, new), unique & ~RESENT, self._is_repeated(unique))
        self._reply(unique)

    async def _open(self, unique: int, node: int) -> None:
        (flags,), handle = kernel.U32.unpack_from(self._request, BODY), unique & ~RESENT
        await self._fs.open(node, handle, flags, self._thread())
        self._reply(unique, self._opened(handle, flags))

    def _opened(self, handle: int, flags: int) -> bytes:
        how = kernel.OPEN_KEEP_CACHE
        if not is_for_writing(flags) and not flags & (os.O_CREAT | os.O_TRUNC):
            how |= kernel.OPEN_NO_FLUSH
        elif flags & os.O_ACCMODE == os.O_WRONLY and self._fs.connection.direct_writes:
            how |= kernel.OPEN_DIRECT_IO  # it can never be mapped, and this saves a copy
        return kernel.OPEN_OUT.pack(handle, how)

    async def _write(self, unique: int, node: int) -> None:
        handle, offset, size = self._span()
        start = BODY + kernel.WRITE_IN.size
        await self._fs.write(node, handle, offset, memoryview(self._request)[start : start + size], self._thread())
        self._reply(unique, kernel.XATTR.pack(size))

    async def _readdir(self, unique: int, node: int) -> None:
        handle, offset, room = self._span()
        body = bytearray()
        for after, child in enumerate(await self._fs.list_dir(node, handle, offset), offset + 1):
            name = child.name.encode()
            record = (
                kernel.DIRENT.pack(_UNKNOWN_INODE, after, len(name), child.kind >> 12) + name + bytes(-len(name) % 8)
            )
            if len(body) + len(record) > room:
                break
            body += record
        self._reply(unique, body)

    async def _statfs(self, unique: int, _: int) -> None:
        space = await self._fs.space()
        size, free = space.size // STATFS_BLOCK, space.free // STATFS_BLOCK
        self._reply(unique, kernel.STATFS_OUT.pack(size, free, free, size, free, STATFS_BLOCK, MAX_NAME, STATFS_BLOCK))

    async def _getxattr(self, unique: int, node: int) -> None:
        room = self._xattr_room()
        self._reply_xattr(unique, room, await self._fs.attribute(node, self._name(BODY + kernel.XATTR.size)))


def _fields(found: Attributes, owner: tuple[int, int]) -> tuple[int, ...]:
    seconds, nanoseconds = divmod(found.mtime_ns, _SECOND)
    times = (seconds, seconds, seconds, nanoseconds, nanoseconds, nanoseconds)
    return (found.node, found.size, -(-found.size // 512), *times, found.mode, found.links, *owner, 0, MAX_WRITE, 0)
