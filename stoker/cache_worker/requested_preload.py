"""A preload that someone asked for and is watching."""

import time

from stoker.api.errors import CacheFull
from stoker.api.quantities import format_size
from stoker.cache_worker.filler import Filler
from stoker.cache_worker.preload import Preload, paced
from stoker.cache_worker.snapshot import Snapshot
from stoker.protocol.process import spawn
from stoker.protocol.status import PreloadProgress

LEASE_SECONDS = 3


class RequestedPreload:
    def __init__(self, filler: Filler, snapshot: Snapshot, path: str) -> None:
        self._filler = filler
        self._snapshot = snapshot
        self._path = path
        self._preload = Preload(filler, snapshot, path)
        self._progress = PreloadProgress()
        self._polled = time.monotonic()
        self.task = spawn(self._run())

    @property
    def abandoned(self) -> bool:
        return time.monotonic() - self._polled > LEASE_SECONDS

    def poll(self) -> PreloadProgress:
        self._polled = time.monotonic()
        progress = self._progress
        if progress.done:
            return progress
        progress.cached_files, progress.cached_bytes = self._preload.cached_files, self._preload.cached_bytes
        if self.task.done():
            progress.done, progress.problem = True, "the preload ended unexpectedly; see the worker's log"
        elif self._snapshot.problem:
            progress.done, progress.problem = True, f"cannot list the files: {self._snapshot.problem}"
            self.task.cancel()
        return progress

    async def _run(self) -> None:
        await self._snapshot.sealed.wait()
        files = total = 0
        async for file in paced(self._snapshot.tree.walk(self._path)):
            files, total = files + 1, total + file.stored.size
        self._progress.files, self._progress.total_bytes = files, total
        await self._preload.run()
        checked = PreloadProgress(done=True, files=files, total_bytes=total)
        async for file in paced(self._snapshot.tree.walk(self._path)):
            cached = self._filler.cache.cached_bytes_of(file)
            checked.cached_files += cached == file.stored.size
            checked.cached_bytes += cached
        if checked.cached_files < files:
            checked.problem = f"{format_size(total - checked.cached_bytes)} is not cached: {self._cause()}"
        self._progress = checked

    def _cause(self) -> str:
        preload = self._preload
        if preload.failures and not isinstance(preload.stopped_by, CacheFull):
            return f"{preload.failures} of the files failed, first {preload.first_failure}"
        size = format_size(sum(tier.size for tier in self._filler.cache.tiers))
        return f"it does not fit in the cache of {size}, or the cache's disk is full"
