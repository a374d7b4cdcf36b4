"""The read-only file system that both engines drive.

Its coroutines finish without suspending when the answer is at hand, and the direct engine counts on that for its
speed. When one raises, `errno_for` says what the reader sees.
"""

import asyncio
import errno
import logging
import os
import stat
import time
from collections.abc import Iterator
from itertools import chain

from stoker.api.errors import Refusal, StokerError
from stoker.api.objects import DIRECTORY, Entry
from stoker.catalog.names import MAX_NAME, MAX_PATH, prefix_of
from stoker.fuse_sidecar.cache_view import CacheView
from stoker.fuse_sidecar.handles import Handles
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.metadata import Metadata
from stoker.fuse_sidecar.meter import Meter
from stoker.fuse_sidecar.nodes import Nodes
from stoker.fuse_sidecar.open_files import OpenFiles
from stoker.fuse_sidecar.reserved import Reserved
from stoker.fuse_sidecar.state_file import StateFile
from stoker.fuse_sidecar.worker_link import WorkerLink
from stoker.protocol import worker_messages as messages
from stoker.protocol.channel import Parcel, refuse
from stoker.protocol.process import spawn

log = logging.getLogger(__name__)

VALID_SECONDS = 365 * 24 * 3600
"""A node is one version of one path, and a snapshot never changes, so the kernel may keep what it is told."""
IO_SIZE = 128 * 1024
STATFS_BLOCK = 4096
LISTED_NODES = 500_000
"""Past this many, a listing gives only names, and a node is made when its file is used."""
MAX_NODES = 2_000_000
"""Past this many, the kernel is asked to forget some."""


def mode_of(size: int) -> int:
    # Writable bits, although the mount is not: copies inherit them, and a read-only copy is a nuisance.
    return stat.S_IFDIR | 0o755 if size == DIRECTORY else stat.S_IFREG | 0o644


def errno_for(error: Exception, request: str) -> int:
    """Whatever went wrong fails that one request."""
    if isinstance(error, Refusal):
        return error.errno
    if isinstance(error, StokerError):
        log.warning("%s failed: %s", request, error)
        return error.errno
    log.error("%s failed", request, exc_info=error)
    return errno.EIO


class FileSystem:
    def __init__(self, keeper: KeeperLink, cache: CacheView, engine: str) -> None:
        state = StateFile(keeper.state.fd)
        self._cache = cache
        self._worker = WorkerLink(keeper)
        self._metadata = Metadata(self._worker, cache)
        self.nodes = Nodes(state, time.time_ns())
        self.meter = Meter(keeper, self._worker)
        self.files = OpenFiles(self.nodes, Handles(state), keeper, self._worker, cache, self.meter)
        self._reserved = Reserved(keeper, self._worker, engine, self.meter)
        self.uid, self.gid = os.geteuid(), os.getegid()
        self.name_seconds: float = VALID_SECONDS
        """How long the kernel may believe that a name means a node, or nothing."""

    async def run(self) -> None:
        await self._worker.stay_connected(self._hear, self._connected)

    @property
    def listings_may_be_kept(self) -> bool:
        return self._metadata.is_frozen

    async def lookup(self, parent: int, name: bytes) -> tuple[int, Entry] | None:
        """The node, which the kernel must now be told of, and its entry; None if there is no such name."""
        prefix = prefix_of(self.nodes[parent].path)
        if len(name) > MAX_NAME or len(prefix) + len(name) > MAX_PATH:
            raise Refusal(errno.ENAMETOOLONG)
        try:
            path = prefix + name.decode()
        except UnicodeDecodeError:
            return None
        entry = await self._metadata.lookup(path)
        return (self.nodes.remember(prefix, entry), entry) if entry else None

    async def list_dir(
        self, node_id: int, handle: int, offset: int, sparing: bool = False
    ) -> Iterator[tuple[int, Entry]]:
        """Some entries from `offset` on, each with its node. Give an entry that is not passed on back to `forget`.

        With `sparing`, the node may be 0.
        """
        node = self.nodes[node_id]
        prefix = prefix_of(node.path)
        entries = await self._metadata.entries(node.path, handle, max(offset - 2, 0))
        dots = [Entry(name, DIRECTORY, node.mtime_ns, node.id) for name in (".", "..")[offset:]]
        if sparing and self.nodes.count > LISTED_NODES:
            return ((0, entry) for entry in (*dots, *entries))
        # The kernel makes no nodes of the dots.
        return chain(((0, dot) for dot in dots), ((self.nodes.remember(prefix, entry), entry) for entry in entries))

    def usage(self) -> tuple[int, int]:
        """Blocks and files, as far as they are known."""
        summary = self._metadata.sealed.summary if self._metadata.sealed else None
        return (-(-summary.total_bytes // STATFS_BLOCK), summary.files) if summary else (0, 0)

    async def attribute(self, node_id: int, name: bytes) -> bytes:
        return await self._reserved.value(self.nodes[node_id].path, name)

    def _connected(self, serving: messages.Serving) -> None:
        self._cache.rescan()
        self._metadata.connected(serving)
        self.name_seconds = VALID_SECONDS if serving.valid_seconds is None else serving.valid_seconds
        self.files.followed, self.files.live = False, serving.valid_seconds is not None
        spawn(self._let_go_of_all())  # any of them may have been evicted while nobody could tell us

    async def _let_go_of_all(self) -> None:
        for batch in self.nodes.batches():
            self.files.let_go(batch)
            await asyncio.sleep(0)

    async def _hear(self, parcel: Parcel) -> None:
        match parcel.message:
            case messages.Evicted(everything=True):
                spawn(self._let_go_of_all())
            case messages.Evicted(ids):
                self.files.let_go(filter(None, map(self.nodes.find, ids)))
            case messages.Sealed(snapshot):
                self._metadata.open_sealed(snapshot)
            case messages.Follow(wanted):
                self.files.followed = wanted
            case _:
                await refuse(parcel)
