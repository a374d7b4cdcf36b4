"""Making, removing and describing the names of a writable mount. The store has each change when its call returns."""

import contextlib
import errno
import stat
import time

from stoker.api.errors import Refusal
from stoker.api.objects import Details, StoredObject
from stoker.cache_worker.writing.drafts import Drafts
from stoker.cache_worker.writing.names import path_in
from stoker.cache_worker.writing.nodes import Node, Nodes, file_of
from stoker.cache_worker.writing.record import Place
from stoker.cache_worker.writing.setting import Setting
from stoker.protocol.write_messages import Make
from stoker.sources.writer import Writer


class Changes:
    """The caller has its turn."""

    def __init__(self, setting: Setting, nodes: Nodes, drafts: Drafts) -> None:
        self._setting, self._nodes, self._drafts = setting, nodes, drafts

    async def make(self, request: Make) -> Node:
        """The kernel has just found that there is no such name."""
        path, kind = path_in(self._nodes[request.parent], request.name), stat.S_IFMT(request.mode)
        key = f"{path}/" if kind == stat.S_IFDIR else path
        await self._setting.writer(path)
        writer = await self._setting.writer(key)
        if known := self._nodes.at(path):
            if known.record.request == request.request:
                return known
            if known.is_written:
                raise Refusal(errno.EEXIST)
        if kind not in (stat.S_IFREG, stat.S_IFDIR) and not (kind == stat.S_IFLNK and writer.store.keeps_links):
            raise Refusal(errno.EPERM)
        if not self._setting.staging.free:
            raise Refusal(errno.ENOSPC)
        stored = None if request.handle else await writer.put(key, request.target, Details(request.mode))
        node = self._nodes.add(path, request.mode, time.time_ns())
        node.record.base, node.record.request = stored, request.request
        if request.handle:
            node.record.handles[request.handle] = node.record.dirty = True
            try:
                self._drafts.of(node)
            except OSError:
                node.record.handles, node.record.dirty = {}, False
                self._nodes.unname(node, Place.REMOVED)
                self._nodes.drop_if_unused(node)
                raise
        else:
            self._nodes.save(node)
            self._setting.live.doubt(path)
        return node

    async def remove_file(self, parent: Node, name: str) -> None:
        writer = await self._setting.writer(path := path_in(parent, name))
        await self.keep_directory(parent, writer)
        if not (node := self._nodes.at(path)):
            await writer.delete(path)
            return
        async with node.naming:
            await self.preserve(node)
            await writer.delete(path)
            await self.removed(node)

    async def remove_directory(self, parent: Node, name: str) -> None:
        writer = await self._setting.writer(path := path_in(parent, name))
        if await self.has_entries(path):
            raise Refusal(errno.ENOTEMPTY)
        await self.keep_directory(parent, writer)
        await writer.delete(f"{path}/")
        if node := self._nodes.at(path):
            await self.removed(node)

    async def describe(self, node: Node, mode: int | None, mtime_ns: int | None) -> None:
        record = node.record
        async with node.naming:
            if record.place == Place.SUPERSEDED:
                raise Refusal(errno.ESTALE)
            mode = record.mode if mode is None else stat.S_IFMT(record.mode) | stat.S_IMODE(mode)
            details = Details(mode, node.details.mtime_ns if mtime_ns is None else mtime_ns)
            if details == node.details:
                return
            key = f"{record.path}/" if node.is_directory and record.path else record.path
            source = await self._setting.link.get()
            writer = await self._setting.writer(key) if key or source.writer(key) else None
            # A draft's go with it. A source's root has no object to carry them.
            if writer and key != writer.prefix and record.place == Place.NAMED and not record.dirty:
                if node.is_directory:
                    record.base = await writer.put(key, b"", details)
                else:
                    self.moved(node, await writer.copy(node.file.stored, key, details))
            record.mode, record.keeps_mtime = mode, details.mtime_ns is not None
            record.mtime_ns = record.mtime_ns if details.mtime_ns is None else details.mtime_ns
            await self.saved(node)

    async def has_entries(self, path: str) -> bool:
        if self._nodes.unpublished(f"{path}/"):
            return True
        source = await self._setting.link.get()
        async with contextlib.aclosing(source.list_dir(f"{path}/")) as pages:
            async for page in pages:
                if page.prefixes or page.left_out or any(stored.key != f"{path}/" for stored in page.objects):
                    return True
        return False

    async def keep_directory(self, directory: Node, writer: Writer) -> None:
        """A directory that has no marker would vanish with its last entry."""
        key = f"{directory.record.path}/"
        if not directory.record.base and directory.record.path and key != writer.prefix:
            directory.record.base = await writer.put(key, b"", directory.details)
            self._nodes.save(directory)

    async def preserve(self, node: Node) -> None:
        """Before its object goes, an open file gets a copy of its own."""
        if node.record.handles and (node.draft or node.record.base):
            await self._drafts.of(node).fill(0, node.size)

    async def removed(self, node: Node) -> None:
        record = node.record
        if record.base and not node.is_directory:
            self._setting.keeping.evict(node.file)
        was_pending, record.base, record.pending = record.pending, None, False
        self._nodes.unname(node, Place.REMOVED)
        self._setting.live.doubt(record.path)
        self._drafts.start_over(node)
        if not record.handles:
            self._drafts.drop(node)
        if was_pending:
            await self._nodes.journal.sync()

    def moved(self, node: Node, copy: StoredObject) -> None:
        """The store has the node's version under another name, or with other details."""
        old, node.record.base = node.file, copy
        self._setting.keeping.copied(old, file_of(copy))

    async def saved(self, node: Node) -> None:
        self._nodes.save(node)
        self._setting.live.doubt(node.record.path)
        if node.record.pending:
            await self._nodes.journal.sync()
        elif node.record.base and not node.record.dirty and not node.is_directory:
            await self._setting.keeping.hand_on(node.file)
