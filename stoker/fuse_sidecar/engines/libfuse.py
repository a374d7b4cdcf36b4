"""The reference engine, on libfuse through pyfuse3. It has no passthrough and cannot take over a live mount."""

import errno
import itertools
import logging
import os
from collections.abc import Sequence

import pyfuse3
import pyfuse3.asyncio
from pyfuse3 import EntryAttributes, FileHandleT, FileNameT, InodeT, RequestContext

from stoker.api.objects import DIRECTORY, Entry
from stoker.catalog.names import MAX_NAME
from stoker.fuse_sidecar.engines.containment import contained
from stoker.fuse_sidecar.engines.libfuse_common import CommonOperations
from stoker.fuse_sidecar.engines.libfuse_writable import WritableOperations
from stoker.fuse_sidecar.filesystem import IO_SIZE, STATFS_BLOCK, VALID_SECONDS, FileSystem, mode_of
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.nodes import Node
from stoker.fuse_sidecar.writable import WritableFileSystem

_NODES = 1 << 32
"""pyfuse3 passes `readdir` only the handle, so that holds the node as well."""
_MAX_TASKS = 1024
"""Each request that waits for the store occupies one, and hits must not queue behind them."""


async def serve(fs: FileSystem | WritableFileSystem, keeper: KeeperLink) -> None:
    """Returns when the file system is unmounted."""
    # An answer that comes after an unmount finds nobody waiting, which is no error.
    logging.getLogger("pyfuse3").addFilter(lambda record: os.strerror(errno.ENOENT) not in record.getMessage())
    pyfuse3.asyncio.enable()
    operations = Operations(fs) if isinstance(fs, FileSystem) else WritableOperations(fs)
    pyfuse3.init(operations, f"/dev/fd/{os.dup(keeper.device.fd)}", set())
    await pyfuse3.main(max_tasks=_MAX_TASKS)


class Operations(CommonOperations):
    _fs: FileSystem

    def __init__(self, fs: FileSystem) -> None:
        self._fs = fs
        self._handles = itertools.count(1)

    def _attributes(self, node_id: int, entry: Entry | Node) -> EntryAttributes:
        attributes = EntryAttributes()
        attributes.st_ino = InodeT(node_id)
        attributes.st_mode = pyfuse3.ModeT(mode_of(entry.size))
        attributes.st_size = 0 if entry.size == DIRECTORY else entry.size
        attributes.st_blocks = -(-attributes.st_size // 512)
        attributes.st_blksize = IO_SIZE
        attributes.st_atime_ns = attributes.st_mtime_ns = attributes.st_ctime_ns = entry.mtime_ns
        attributes.st_uid, attributes.st_gid = self._fs.uid, self._fs.gid
        attributes.entry_timeout, attributes.attr_timeout = self._fs.name_seconds, VALID_SECONDS
        return attributes

    @contained
    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        if found := await self._fs.lookup(parent_inode, name):
            return self._attributes(*found)
        absent = EntryAttributes()
        absent.entry_timeout = self._fs.name_seconds
        return absent

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        for node_id, lookups in inode_list:
            self._fs.files.forget(node_id, lookups)

    @contained
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        return self._attributes(inode, self._fs.nodes[inode])

    @contained
    async def open(self, inode: InodeT, flags: pyfuse3.FlagT, ctx: RequestContext) -> pyfuse3.FileInfo:
        handle = next(self._handles)
        await self._fs.files.open(inode, handle)
        return pyfuse3.FileInfo(fh=FileHandleT(handle), keep_cache=True)

    @contained
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        return await self._fs.files.read(fh, off, size)  # type: ignore[return-value]  # any buffer will do

    @contained
    async def release(self, fh: FileHandleT) -> None:
        self._fs.files.release(fh)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        return FileHandleT(next(self._handles) % _NODES * _NODES + inode)

    @contained
    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        for offset, (node_id, entry) in enumerate(await self._fs.list_dir(fh % _NODES, fh, start_id), start_id + 1):
            attributes = self._attributes(node_id or fh % _NODES, entry)
            if not pyfuse3.readdir_reply(token, FileNameT(entry.name.encode()), attributes, offset):
                self._fs.files.forget(node_id, 1)
                break

    async def releasedir(self, fh: FileHandleT) -> None:
        pass

    @contained
    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        data = pyfuse3.StatvfsData()
        data.f_blocks, data.f_files = self._fs.usage()
        data.f_bsize = data.f_frsize = STATFS_BLOCK
        data.f_namemax = MAX_NAME
        return data
