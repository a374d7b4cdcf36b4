"""Opening, reading, writing and closing the files of a writable mount."""

import errno
import stat
import time

from stoker.api.errors import Refusal, VersionGone
from stoker.cache_worker.tiers.payload import FilePart
from stoker.cache_worker.writing.draft import Draft
from stoker.cache_worker.writing.drafts import Drafts
from stoker.cache_worker.writing.nodes import Node, Nodes
from stoker.cache_worker.writing.parts import MAX_FILE
from stoker.cache_worker.writing.record import Place
from stoker.cache_worker.writing.setting import Setting
from stoker.protocol.write_messages import Bytes, Stored


class Contents:
    def __init__(self, setting: Setting, nodes: Nodes, drafts: Drafts) -> None:
        self._setting, self._nodes, self._drafts = setting, nodes, drafts

    async def open(self, node: Node, handle: int, writes: bool, truncates: bool) -> Stored | None:
        record = node.record
        if handle in record.handles:  # asked again; what was written since must not be cut off
            truncates = truncates and not record.dirty
        elif writes or truncates:
            await self._setting.writer(record.path)
        async with node.naming:
            # The kernel then looks the name up again.
            if not (node.draft or record.base) or (record.place == Place.SUPERSEDED and (writes or truncates)):
                raise Refusal(errno.ESTALE)
            record.handles[handle] = writes or truncates
            self._nodes.save(node)
        try:
            if truncates:
                await self.truncate(node, 0)
        except BaseException:
            await self.release(node, handle)
            raise
        return None if node.draft else self._stored(node)

    async def read(self, node: Node, offset: int, length: int) -> Bytes | Stored:
        while draft := node.draft:
            try:
                return Bytes(await draft.read(offset, length))
            except VersionGone:
                if node.draft is draft:
                    raise
        if not node.record.base:
            raise Refusal(errno.ESTALE)
        return self._stored(node)

    async def read_link(self, node: Node) -> Bytes:
        if not stat.S_ISLNK(node.record.mode) or not node.record.base:
            raise Refusal(errno.ESTALE)
        return Bytes((await self._setting.filler.part(node.file, 0)).read())

    async def write(self, node: Node, offset: int, data: bytes | FilePart) -> None:
        length = data.length if isinstance(data, FilePart) else len(data)
        if not any(node.record.handles.values()):
            raise Refusal(errno.EBADF)
        async with node.content:
            draft = await self._changing(node, offset + length)
            try:
                await draft.write(offset, data, self._setting.write_back)
            except BaseException:
                self._drafts.start_over(node)  # some of it may have been written
                raise
            await self._drafts.written(node, offset, length)

    async def truncate(self, node: Node, size: int) -> None:
        await self._setting.writer(node.record.path)
        async with node.content:
            if size != node.size:
                draft = await self._changing(node, size)
                if size < draft.size:
                    self._drafts.start_over(node)
                await draft.truncate(size)

    async def flush(self, node: Node, is_sync: bool) -> None:
        record = node.record
        if not record.dirty or (record.pending and self._setting.write_back and not is_sync):
            return
        async with node.content:
            # A draft with holes needs its base, which the store could lose before the upload.
            if self._setting.write_back and not is_sync and node.draft and node.draft.is_whole:
                await self._drafts.defer(node)
            else:
                await self._drafts.publish(node)

    async def release(self, node: Node, handle: int) -> None:
        """What is dirty at the last release came through a mapping, or failed at its close. It is kept and retried."""
        record = node.record
        record.handles.pop(handle, None)
        self._nodes.save(node)
        if record.place == Place.NAMED:
            await self.leave_to_the_worker(node)
        if not record.handles and (record.place != Place.NAMED or not record.dirty):
            self._drafts.drop(node)

    async def leave_to_the_worker(self, node: Node) -> None:
        """If it is dirty, and no close is still to come."""

        def is_left() -> bool:
            return node.record.dirty and not node.record.pending and not any(node.record.handles.values())

        if is_left():
            async with node.content:
                if is_left():
                    await self._drafts.defer(node)

    async def _changing(self, node: Node, size: int) -> Draft:
        record = node.record
        if size > MAX_FILE:
            raise Refusal(errno.EFBIG)
        if record.pending:  # it was promised as it is
            await self._drafts.publish(node)
        if not stat.S_ISREG(record.mode) or record.place == Place.SUPERSEDED or not (node.draft or record.base):
            raise Refusal(errno.ESTALE)
        draft, record.mtime_ns = self._drafts.of(node), time.time_ns()
        if not record.dirty or record.keeps_mtime:
            record.dirty, record.keeps_mtime = True, False
            self._nodes.save(node)
        return draft

    def _stored(self, node: Node) -> Stored:
        file = self._setting.live.remember(node.file)
        return Stored(file.stored.key, file.id, file.stored.size)
