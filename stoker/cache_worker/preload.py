"""Loading many files into the cache, behind every reader."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TypeVar

from stoker.api.errors import CacheFull, StokerError, VersionGone
from stoker.cache_worker.filler import Filler
from stoker.cache_worker.gate import LIMITS, Urgency
from stoker.cache_worker.snapshot import Snapshot
from stoker.catalog.tree import File
from stoker.protocol.cache_files import block_length

T = TypeVar("T")

_STRIDE = 200
_MAX_FAILURES_IN_A_ROW = 100


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Go through a long list without holding up the worker's other business."""
    for number, item in enumerate(items, 1):
        yield item
        if number % _STRIDE == 0:
            await asyncio.sleep(0)


class Preload:
    def __init__(self, filler: Filler, snapshot: Snapshot, path: str) -> None:
        self.cached_files = self.cached_bytes = 0
        self.failures = 0
        self.first_failure = ""
        self.stopped_by: StokerError | None = None
        self._filler = filler
        self._snapshot = snapshot
        self._path = path
        self._in_a_row = 0
        self._blocks_to_go: dict[bytes, int] = {}

    async def run(self, permit: Callable[[int], Awaitable[None]] | None = None) -> None:
        """One pass. `permit` is awaited with the size of each block before it is fetched."""
        slots = asyncio.Semaphore(LIMITS[Urgency.PRELOAD].reads)
        await self._filler.cache.loaded()
        async with asyncio.TaskGroup() as loads:
            async for file in paced(self._snapshot.tree.walk(self._path)):
                size, missing = file.stored.size, list(self._filler.cache.missing_blocks(file))
                self.cached_bytes += size - sum(block_length(size, block) for block in missing)
                if missing:
                    self._blocks_to_go[file.id] = len(missing)
                else:
                    self.cached_files += 1
                for block in missing:
                    if permit:
                        await permit(block_length(size, block))
                    await slots.acquire()
                    if self.stopped_by:
                        return
                    if file.id not in self._blocks_to_go:  # one of its blocks failed
                        slots.release()
                        break
                    loads.create_task(self._load(file, block)).add_done_callback(lambda _: slots.release())

    async def _load(self, file: File, block: int) -> None:
        try:
            if isinstance(await self._filler.get(self._snapshot, file, block, Urgency.PRELOAD), bytes):
                self.stopped_by = CacheFull("the cache has no more room")
                return
        except StokerError as error:
            self._fail(file, error)
            return
        self._in_a_row = 0
        self.cached_bytes += block_length(file.stored.size, block)
        if file.id in self._blocks_to_go:
            self._blocks_to_go[file.id] -= 1
            if not self._blocks_to_go[file.id]:
                del self._blocks_to_go[file.id]
                self.cached_files += 1

    def _fail(self, file: File, error: StokerError) -> None:
        if self._blocks_to_go.pop(file.id, None):
            self.failures += 1
            self.first_failure = self.first_failure or f"{file.stored.key}: {error}"
            self._in_a_row += not isinstance(error, VersionGone)
            if self._in_a_row >= _MAX_FAILURES_IN_A_ROW:
                self.stopped_by = error
