"""The reference engine's handlers for a writable mount."""

import asyncio
import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, FileNameT, FlagT, InodeT, ModeT, RequestContext

from stoker.api.errors import Refusal
from stoker.catalog.names import MAX_NAME
from stoker.fuse_sidecar.engines.containment import contained
from stoker.fuse_sidecar.engines.libfuse_common import CommonOperations
from stoker.fuse_sidecar.filesystem import STATFS_BLOCK
from stoker.fuse_sidecar.writable import ATTRIBUTE_SECONDS, WritableFileSystem, is_for_writing, name_seconds
from stoker.protocol.write_messages import MAX_WRITE, Attributes, Change

_LISTED_AT_ONCE = 24
"""About what fits in one of the kernel's requests. Each takes a look-up, as pyfuse3 lists only with attributes."""


class _Handle(NamedTuple):
    node: int
    opener: int = 0
    writes: bool = False


class WritableOperations(CommonOperations):
    _fs: WritableFileSystem

    def __init__(self, fs: WritableFileSystem) -> None:
        self._fs = fs
        self._numbers = itertools.count(1)
        self._handles: dict[int, _Handle] = {}

    def _entry(self, found: Attributes) -> EntryAttributes:
        entry = EntryAttributes()
        entry.st_ino, entry.st_mode, entry.st_nlink = InodeT(found.node), ModeT(found.mode), found.links
        entry.st_size, entry.st_blocks, entry.st_blksize = found.size, -(-found.size // 512), MAX_WRITE
        entry.st_atime_ns = entry.st_mtime_ns = entry.st_ctime_ns = found.mtime_ns
        entry.st_uid, entry.st_gid = os.geteuid(), os.getegid()
        entry.entry_timeout, entry.attr_timeout = name_seconds(found), ATTRIBUTE_SECONDS
        return entry

    @contained
    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        return self._entry(await self._fs.lookup(parent_inode, name))

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        for node, lookups in inode_list:
            self._fs.forget([(node, lookups)])

    @contained
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        return self._entry(await self._fs.stat(inode))

    @contained
    async def setattr(
        self,
        inode: InodeT,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: FileHandleT | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        size, mode = attr.st_size if fields.update_size else None, attr.st_mode if fields.update_mode else None
        change = Change(inode, size, mode, attr.st_mtime_ns if fields.update_mtime else None, fh is not None)
        return self._entry(await self._fs.change(change))

    @contained
    async def create(
        self, parent_inode: InodeT, name: FileNameT, mode: ModeT, flags: FlagT, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        made = await self._fs.create(parent_inode, name, mode, handle := next(self._numbers), 0)
        self._handles[handle] = _Handle(made.node, ctx.pid, writes=True)
        return FileInfo(fh=FileHandleT(handle), keep_cache=True), self._entry(made)

    @contained
    async def mknod(
        self, parent_inode: InodeT, name: FileNameT, mode: ModeT, rdev: int, ctx: RequestContext
    ) -> EntryAttributes:
        return self._entry(await self._fs.make(parent_inode, name, mode, next(self._numbers)))

    @contained
    async def mkdir(self, parent_inode: InodeT, name: FileNameT, mode: ModeT, ctx: RequestContext) -> EntryAttributes:
        return self._entry(await self._fs.make(parent_inode, name, mode | stat.S_IFDIR, next(self._numbers)))

    @contained
    async def symlink(
        self, parent_inode: InodeT, name: FileNameT, target: FileNameT, ctx: RequestContext
    ) -> EntryAttributes:
        return self._entry(await self._fs.make(parent_inode, name, stat.S_IFLNK | 0o777, next(self._numbers), target))

    async def link(
        self, inode: InodeT, new_parent_inode: InodeT, new_name: FileNameT, ctx: RequestContext
    ) -> EntryAttributes:
        raise pyfuse3.FUSEError(errno.EPERM)

    @contained
    async def readlink(self, inode: InodeT, ctx: RequestContext) -> FileNameT:
        return FileNameT(await self._fs.read_link(inode))

    @contained
    async def unlink(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        await self._fs.remove(parent_inode, name, is_directory=False)

    @contained
    async def rmdir(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> None:
        await self._fs.remove(parent_inode, name, is_directory=True)

    @contained
    async def rename(
        self,
        parent_inode_old: InodeT,
        name_old: FileNameT,
        parent_inode_new: InodeT,
        name_new: FileNameT,
        flags: FlagT,
        ctx: RequestContext,
    ) -> None:
        if flags & ~pyfuse3.RENAME_NOREPLACE:
            raise Refusal(errno.EINVAL)
        await self._fs.rename((parent_inode_old, name_old), (parent_inode_new, name_new), next(self._numbers), False)

    @contained
    async def open(self, inode: InodeT, flags: FlagT, ctx: RequestContext) -> FileInfo:
        await self._fs.open(inode, handle := next(self._numbers), flags, 0)
        self._handles[handle] = _Handle(inode, ctx.pid, is_for_writing(flags) or bool(flags & os.O_TRUNC))
        return FileInfo(fh=FileHandleT(handle), keep_cache=True)

    @contained
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        return await self._fs.read(self._handles[fh].node, off, size)  # type: ignore[return-value]  # any buffer will do

    @contained
    async def write(self, fh: FileHandleT, off: int, buf: bytes) -> int:
        await self._fs.write(self._handles[fh].node, fh, off, buf, 0)
        return len(buf)

    @contained
    async def flush(self, fh: FileHandleT) -> None:
        """pyfuse3 does not say who closes. So a close counts once the opener has no descriptor left for it."""
        handle = self._handles[fh]
        if handle.writes and _written_by(handle.opener, handle.node) < list(self._handles.values()).count(handle):
            await self._fs.close(handle.node, fh, 0)

    @contained
    async def fsync(self, fh: FileHandleT, datasync: bool) -> None:
        await self._fs.sync(self._handles[fh].node)

    @contained
    async def release(self, fh: FileHandleT) -> None:
        await self._fs.release(self._handles.pop(fh).node, fh)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        self._handles[handle := next(self._numbers)] = _Handle(inode)
        return FileHandleT(handle)

    @contained
    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        node, told = self._handles[fh].node, False
        while not told and (children := (await self._fs.list_dir(node, fh, start_id))[:_LISTED_AT_ONCE]):
            names = [child.name.encode() for child in children]
            is_full = False
            for name, found in zip(
                names, await asyncio.gather(*(self._listed(node, name) for name in names)), strict=True
            ):
                start_id += 1
                if found:
                    is_full = is_full or not pyfuse3.readdir_reply(token, FileNameT(name), self._entry(found), start_id)
                    told = True
                    if is_full and name not in (b".", b".."):
                        self._fs.forget([(found.node, 1)])

    async def _listed(self, directory: int, name: bytes) -> Attributes | None:
        try:
            return await (self._fs.stat(directory) if name in (b".", b"..") else self._fs.lookup(directory, name))
        except Refusal as refusal:
            if refusal.errno != errno.ENOENT:
                raise
        return None

    async def releasedir(self, fh: FileHandleT) -> None:
        await self.release(fh)

    @contained
    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        data, space = pyfuse3.StatvfsData(), await self._fs.space()
        data.f_blocks = data.f_files = space.size // STATFS_BLOCK
        data.f_bfree = data.f_bavail = data.f_ffree = data.f_favail = space.free // STATFS_BLOCK
        data.f_bsize, data.f_frsize, data.f_namemax = STATFS_BLOCK, STATFS_BLOCK, MAX_NAME
        return data


def _written_by(process: int, node: int) -> int:
    """Its descriptors that can write to the node. Nothing here touches the mount, and node ids are random."""
    count = 0
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{process}/fdinfo").iterdir():
            with contextlib.suppress(OSError):
                fields = dict(line.split()[:2] for line in path.read_text().splitlines()[:4])
                count += fields.get("ino:") == str(node) and is_for_writing(int(fields["flags:"], 8))
    return count
