"""The preload that cold reads set off.

It must keep a GPU busy in the first epoch, and must not download a bucket for someone who only looked into it. So it
starts at the third cold file, only if the whole dataset fits, and goes only as far as the readers' misses have earned.
A training job earns the whole dataset within moments; someone who opens a handful of files earns a bounded amount.
A dataset that fits the cluster but not this node goes to its owners.
"""

import asyncio
import logging
from collections.abc import Callable

from stoker.api.quantities import MIB
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.preloading.destinations import Destination, Owners, ThisNode, fits_here, footprint
from stoker.cache_worker.preloading.preload import Preload
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.protocol.process import spawn

log = logging.getLogger(__name__)

FILES_TO_START = 3
FETCHES_PER_MISS = 1000
BYTES_PER_MISS = 128 * MIB
BYTES_PER_BYTE = 8
_MAX_REMEMBERED = 100_000


class FirstReadPreload:
    def __init__(self, filler: Filler, cluster_room: Callable[[], int]) -> None:
        self._filler = filler
        self._cluster_room = cluster_room
        self._task: asyncio.Task[None] | None = None
        self._earned = asyncio.Event()
        self.stop()

    @property
    def active(self) -> bool:
        return self._task is not None and self._earned.is_set()

    def let_go(self, snapshot: Snapshot) -> None:
        if self._task and snapshot is self._snapshot:
            self.stop()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None
        self._missed: set[bytes] = set()
        self._fetches = self._bytes = 0

    def note_miss(self, snapshot: Snapshot, object_id: bytes, length: int) -> None:
        self._bytes += BYTES_PER_BYTE * length
        if object_id not in self._missed:
            self._fetches += FETCHES_PER_MISS
            self._bytes += BYTES_PER_MISS
            if len(self._missed) < _MAX_REMEMBERED:
                self._missed.add(object_id)
        self._earned.set()
        if not self._task and len(self._missed) >= FILES_TO_START and self._destination(snapshot):
            self._snapshot, self._task = snapshot, spawn(self._run(snapshot))

    def _destination(self, snapshot: Snapshot) -> Destination | None:
        info, share = snapshot.info, self._filler.share
        if fits_here(self._filler, info.files, info.total_bytes):
            return ThisNode(self._filler)
        if share.roster.others and footprint(info.files, info.total_bytes) * share.copies <= self._cluster_room():
            return Owners(self._filler)
        return None

    async def _run(self, snapshot: Snapshot) -> None:
        await snapshot.sealed.wait()
        if destination := self._destination(snapshot):
            preload = Preload(destination, snapshot.tree.walk, self._filler.processes, self._filler.bulk)
            await preload.load(self._permit)
            if preload.failures:
                log.warning("preloading failed for %d files, first %s", preload.failures, preload.first_failure)
        self._task = None
        self.stop()

    async def _permit(self, length: int) -> None:
        while self._fetches < 1 or self._bytes < length:
            self._earned.clear()
            await self._earned.wait()
        self._fetches -= 1
        self._bytes -= length
