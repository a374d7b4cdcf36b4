"""The preload that cold reads set off.

It must keep a GPU busy in the first epoch, and must not download a bucket for someone who only looked into it. So it
starts at the third cold file, only if the whole dataset fits, and goes only as far as the readers' misses have earned.
A training job earns the whole dataset within moments; someone who opens a handful of files earns a bounded amount.
"""

import asyncio
import logging

from stoker.api.quantities import MIB
from stoker.cache_worker.filler import Filler
from stoker.cache_worker.preload import Preload
from stoker.cache_worker.snapshot import Snapshot
from stoker.protocol.process import spawn

log = logging.getLogger(__name__)

FILES_TO_START = 3
FETCHES_PER_MISS = 1000
BYTES_PER_MISS = 128 * MIB
BYTES_PER_BYTE = 8
_MAX_REMEMBERED = 100_000


class FirstReadPreload:
    def __init__(self, filler: Filler) -> None:
        self._filler = filler
        self._task: asyncio.Task[None] | None = None
        self._earned = asyncio.Event()
        self.stop()

    @property
    def active(self) -> bool:
        return self._task is not None and self._earned.is_set()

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
        if not self._task and len(self._missed) >= FILES_TO_START and self._may_fit(snapshot):
            self._task = spawn(self._run(snapshot))

    def _may_fit(self, snapshot: Snapshot) -> bool:
        return self._filler.cache.fits(snapshot.tree.summary.files, snapshot.tree.summary.total_bytes)

    async def _run(self, snapshot: Snapshot) -> None:
        await snapshot.sealed.wait()
        if self._may_fit(snapshot):
            preload = Preload(self._filler, snapshot, "")
            await preload.run(self._permit)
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
