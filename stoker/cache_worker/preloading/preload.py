"""Loading many files into the cache, behind every reader, and checking afterwards that they are there."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from stoker.api.errors import CacheFull, StokerError, VersionGone
from stoker.api.objects import File
from stoker.cache_worker.filling.bulk import BATCH_FILES, Bulk
from stoker.cache_worker.filling.gate import LIMITS, Urgency
from stoker.cache_worker.pacing import paced
from stoker.cache_worker.preloading.destinations import Destination
from stoker.protocol.cache_files import block_count, block_length

_MAX_FAILURES_IN_A_ROW = 100
_MISSING_SHOWN = 5
_SHOWN_LENGTH = 200

Files = Callable[[], Iterable[File | None]]
"""None stands for a file that is left out, so that skipping many does not hold up the worker."""


@dataclass
class Tally:
    files: float = 0
    """A file of which only some blocks belong here counts as that fraction."""
    bytes: int = 0
    empty_files: int = 0
    missing_files: int = 0
    missing: list[str] = field(default_factory=list)

    def count(self, file: File, blocks: Sequence[int]) -> None:
        size = file.stored.size
        self.files += len(blocks) / block_count(size) if size else 0
        self.empty_files += not size
        self.bytes += sum(block_length(size, block) for block in blocks)


class Preload:
    def __init__(self, destination: Destination, files: Files, processes: int = 1, bulk: Bulk | None = None) -> None:
        self.cached = Tally()
        self.failures = 0
        self.first_failure = ""
        self.stopped_by: StokerError | None = None
        self._destination = destination
        self._files = files
        self._at_once = LIMITS[Urgency.PRELOAD].reads * processes
        self._bulk = bulk
        self._batch: list[File] = []
        """Grows until its task starts, which is as soon as the pass has to wait for anything."""
        self._in_flight = 0
        self._landed = asyncio.Event()
        self._in_a_row = 0
        self._failed: set[bytes] = set()

    async def load(self, permit: Callable[[int], Awaitable[None]] | None = None) -> None:
        """One pass. `permit` is awaited with the size of each block before it is fetched."""
        async with asyncio.TaskGroup() as loads:
            async for file in paced(self._files()):
                if not file:
                    continue
                self.cached.count(file, ())
                for number, block in enumerate(self._destination.blocks(file)):
                    if number:
                        await asyncio.sleep(0)  # a large file can have very many
                    if self._destination.is_loaded(file, block):
                        self.cached.count(file, [block])
                    elif file.id not in self._failed:
                        if permit:
                            await permit(block_length(file.stored.size, block))
                        await self._start(loads, file, block)
                        if self.stopped_by:
                            return

    async def check(self) -> Tally:
        found, files = Tally(), paced(self._files())
        taking = asyncio.Lock()

        async def take() -> File | None:
            async with taking:
                async for file in files:
                    if file:
                        return file
                return None

        async def look() -> None:
            while file := await take():
                wanted = self._destination.blocks(file)
                held = [block async for block in paced(wanted) if await self._destination.holds(file, block)]
                found.count(file, held)
                if len(held) < len(wanted):
                    found.missing_files += 1
                    found.missing += [file.stored.key[:_SHOWN_LENGTH]][: _MISSING_SHOWN - len(found.missing)]

        await asyncio.gather(*(look() for _ in range(16)))
        return found

    async def _start(self, loads: asyncio.TaskGroup, file: File, block: int) -> None:
        bulk = self._bulk if self._bulk and self._bulk.takes(file) else None
        # A batch begins only with room for all of it, or batches would get ever smaller.
        while self._in_flight + (BATCH_FILES if bulk and not self._batch else 1) > self._at_once:
            self._landed.clear()
            await self._landed.wait()
        if self.stopped_by:
            return
        self._in_flight += 1
        if not bulk:
            loads.create_task(self._load(file, block))
        else:
            if not self._batch:
                loads.create_task(self._load_batch(bulk))
            self._batch.append(file)
        if not bulk or len(self._batch) == BATCH_FILES:
            # One start for each turn of the loop: when the processor is the limit, more in flight would only make each
            # turn longer, and a reader's miss takes a dozen turns.
            await asyncio.sleep(0)

    async def _load_batch(self, bulk: Bulk) -> None:
        files, self._batch = self._batch, []
        async with bulk.loading(files) as stored:
            for file in stored:
                self._loaded(file, 0)
            self._land(len(stored))
            done = {file.id for file in stored}
            await asyncio.gather(*(self._load(file, 0) for file in files if file.id not in done))

    async def _load(self, file: File, block: int) -> None:
        try:
            if await self._destination.load(file, block):
                self._loaded(file, block)
            else:
                self.stopped_by = CacheFull("the cache has no more room")
        except StokerError as error:
            self._fail(file, error)
        finally:
            self._land(1)

    def _loaded(self, file: File, block: int) -> None:
        self._in_a_row = 0
        self.cached.count(file, [block])

    def _land(self, count: int) -> None:
        self._in_flight -= count
        self._landed.set()

    def _fail(self, file: File, error: StokerError) -> None:
        if file.id not in self._failed:
            self._failed.add(file.id)
            self.failures += 1
            self.first_failure = self.first_failure or f"{file.stored.key[:_SHOWN_LENGTH]}: {error}"
            self._in_a_row += not isinstance(error, VersionGone)
            if self._in_a_row >= _MAX_FAILURES_IN_A_ROW:
                self.stopped_by = error
