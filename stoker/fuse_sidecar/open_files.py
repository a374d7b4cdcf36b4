"""Opening and closing files: who serves the reads, and how long a passthrough registration lives.

A registration is kept after the last close, so that the next open is a table look-up. It goes when the kernel forgets
the node or the worker evicts the file, and never while a handle uses it.
"""

import asyncio
import errno
import os
from collections.abc import Iterable

from stoker.api.errors import Refusal
from stoker.fuse_sidecar import kernel
from stoker.fuse_sidecar.cache_view import CacheView
from stoker.fuse_sidecar.handles import Handles
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.meter import Meter
from stoker.fuse_sidecar.nodes import Nodes
from stoker.fuse_sidecar.reader import Reader
from stoker.fuse_sidecar.worker_link import WorkerLink
from stoker.protocol import worker_messages as messages
from stoker.protocol.cache_files import BLOCK_SIZE, object_name
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.process import spawn

_REPORT_SECONDS = {False: 1, True: 0.02}
"""By whether a window follows the readers."""
_DROP_AT_ONCE = 4 * BLOCK_SIZE
"""Every other request waits meanwhile."""


class OpenFiles:
    def __init__(
        self, nodes: Nodes, handles: Handles, keeper: KeeperLink, worker: WorkerLink, cache: CacheView, meter: Meter
    ) -> None:
        self._nodes = nodes
        self._handles = handles
        self._keeper = keeper
        self._worker = worker
        self._cache, self._meter = cache, meter
        self._readers: dict[int, Reader] = {}
        self._opened: list[bytes] = []
        self._closed: list[bytes] = []
        self.followed = self.live = False

    async def open(self, node_id: int, handle: int) -> int:
        """Returns the backing id for the kernel to read from, or 0 if reads are to come to `read`."""
        meter, is_hit = self._meter, True
        if backing_id := self._nodes.backing(node_id):
            self._hit(node_id)
            backing_id = self._handles.add(handle, node_id, backing_id)
        else:
            reader, is_hit = await self._prepare(node_id)
            backing_id = self._handles.add(handle, node_id, self._nodes.backing(node_id))
            if not backing_id:
                self._readers.setdefault(node_id, reader)
        if backing_id:
            meter.passthrough_opens += 1
            if is_hit and meter.is_on:
                meter.passthrough_bytes += self._nodes.size(node_id)
        return backing_id

    async def read(self, handle: int, offset: int, length: int) -> bytes | bytearray:
        node_id = self._handles.node_of(handle)
        if node_id not in self._readers:
            if self._handles.open_nodes[node_id].backing_id:
                # POSIX_FADV_WILLNEED, as pyarrow sends it, for pages that no passthrough read would ever look at.
                raise Refusal(errno.EOPNOTSUPP)
            # It was opened under an earlier server.
            self._readers[node_id] = Reader(self._nodes[node_id], self._worker, self._cache, self._meter, None)
        return await self._readers[node_id].read(offset, length)

    def release(self, handle: int) -> None:
        if closed := self._handles.remove(handle):
            node_id, backing_id = closed
            if self.followed:
                self._tell(self._closed, node_id)
            if not backing_id:
                reader = self._readers.pop(node_id, None)
                if reader and self._keeper.connection.passthrough and reader.has_become_whole():
                    spawn(self._drop_pages(node_id, self._nodes.size(node_id)))
            elif backing_id != self._nodes.backing(node_id):
                self._keeper.release(backing_id)

    def forget(self, node_id: int, lookups: int) -> None:
        if backing_id := self._nodes.forget(node_id, lookups):
            self._keeper.release(backing_id)

    def let_go(self, node_ids: Iterable[int]) -> None:
        """Drop what pins these nodes' cache files, as far as open handles allow."""
        unused = []
        for node_id in node_ids:
            if reader := self._readers.get(node_id):
                reader.drop()
            if backing_id := self._nodes.backing(node_id):
                self._nodes.set_backing(node_id, 0)
                opened = self._handles.open_nodes.get(node_id)
                if not opened or opened.backing_id != backing_id:
                    unused.append(backing_id)
        self._keeper.release(*unused)

    async def _drop_pages(self, node_id: int, size: int) -> None:
        """The next open has passthrough, so the mount's copy of the file would only crowd the cache's out of memory."""
        for offset in range(0, size, _DROP_AT_ONCE):
            if node_id in self._handles.open_nodes:
                return
            kernel.drop_pages(self._keeper.device.fd, node_id, offset, _DROP_AT_ONCE)
            await asyncio.sleep(0)

    def _hit(self, node_id: int) -> None:
        self._meter.hits += 1
        self._tell(self._opened, node_id)

    def _tell(self, ids: list[bytes], node_id: int) -> None:
        if not ids:
            asyncio.get_running_loop().call_later(_REPORT_SECONDS[self.followed], self._report)
        ids.append(self._nodes.object_id(node_id))
        if len(ids) == messages.MAX_IDS:
            self._report()

    def _report(self) -> None:
        if self._opened or self._closed:
            self._worker.notify(messages.Opened(self._opened, self._closed))
            self._opened, self._closed = [], []

    async def _prepare(self, node_id: int) -> tuple[Reader, bool]:
        """Find the cache file and register it. A small object is fetched first, so that it too gets passthrough."""
        node = self._nodes[node_id]
        reader = Reader(node, self._worker, self._cache, self._meter, self._cache.open(object_name(node.id), node.size))
        if is_hit := bool(reader.whole or not node.size):
            self._hit(node_id)
        else:
            self._meter.misses += 1
            if node.size <= BLOCK_SIZE or self.live:  # a stale name must fail the open, which the kernel then repeats
                await reader.piece(0)
        if reader.whole and not self._nodes.backing(node_id):
            await self._register(node_id, reader.whole)
        return reader, is_hit

    async def _register(self, node_id: int, file: Descriptor) -> None:
        if backing_id := await self._keeper.register(file):
            # Meanwhile another open may have registered it, or its eviction notice come and gone.
            if self._nodes.backing(node_id) or not os.fstat(file.fd).st_nlink:
                self._keeper.release(backing_id)
            else:
                self._nodes.set_backing(node_id, backing_id)
