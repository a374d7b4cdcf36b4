"""`stoker preload`: to this node if the files fit it, and otherwise to their owners."""

from stoker.api.errors import CacheFull
from stoker.api.quantities import format_size
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.pacing import paced
from stoker.cache_worker.preloading.destinations import Owners, ThisNode, fits_here
from stoker.cache_worker.preloading.preload import Preload, Tally
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.protocol.status import PreloadProgress


class RequestedPreload:
    def __init__(self, filler: Filler) -> None:
        self._filler = filler
        self._progress = PreloadProgress()
        self._cached = Tally()

    def progress(self) -> PreloadProgress:
        self._progress.cached_files = int(self._cached.files + 1e-6) + self._cached.empty_files
        self._progress.cached_bytes = self._cached.bytes
        return self._progress

    async def run(self, snapshot: Snapshot, path: str) -> PreloadProgress:
        tree, filler, progress = await snapshot.complete(), self._filler, self._progress
        await filler.cache.loaded()
        files = total = 0
        async for file in paced(tree.walk(path)):
            files, total = files + 1, total + file.stored.size
        progress.files, progress.total_bytes = files, total
        progress.spread = bool(filler.share.roster.others) and not fits_here(filler, files, total)
        destination = (Owners if progress.spread else ThisNode)(filler)
        preload = Preload(destination, lambda: tree.walk(path), filler.processes, filler.bulk)
        self._cached = preload.cached
        await preload.load()
        self._cached = checked = await preload.check()
        if checked.missing_files:
            progress.problem = f"{format_size(total - checked.bytes)} is not cached: {self._cause(preload)}"
        self.progress().cached_files = files - checked.missing_files
        return progress

    def _cause(self, preload: Preload) -> str:
        if preload.failures and not isinstance(preload.stopped_by, CacheFull):
            return f"{preload.failures} of the files failed, first {preload.first_failure}"
        if self._progress.spread:
            return "it does not fit in the cluster's cache or the Dataset's quota"
        space = self._filler.cache.space
        size = sum(tier.size for tier in space.tiers)
        if 0 < space.quota < size:
            return f"it does not fit in the quota of {format_size(space.quota)}"
        return f"it does not fit in the cache of {format_size(size)}, or the cache's disk is full"
