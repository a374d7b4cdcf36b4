"""Loading many files into the cache, behind every reader, and checking afterwards that they are there."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from stoker.api.errors import CacheFull, StokerError, VersionGone
from stoker.api.objects import File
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
    def __init__(self, destination: Destination, files: Files, processes: int = 1) -> None:
        self.cached = Tally()
        self.failures = 0
        self.first_failure = ""
        self.stopped_by: StokerError | None = None
        self._destination = destination
        self._files = files
        self._at_once = LIMITS[Urgency.PRELOAD].reads * processes
        self._in_a_row = 0
        self._failed: set[bytes] = set()

    async def load(self, permit: Callable[[int], Awaitable[None]] | None = None) -> None:
        """One pass. `permit` is awaited with the size of each block before it is fetched."""
        slots = asyncio.Semaphore(self._at_once)
        async with asyncio.TaskGroup() as loads:
            async for file in paced(self._files()):
                if not file:
                    continue
                self.cached.count(file, ())
                async for block in paced(self._destination.blocks(file)):
                    if self._destination.is_loaded(file, block):
                        self.cached.count(file, [block])
                    elif file.id not in self._failed:
                        if permit:
                            await permit(block_length(file.stored.size, block))
                        await slots.acquire()
                        if self.stopped_by:
                            return
                        loads.create_task(self._load(file, block)).add_done_callback(lambda _: slots.release())
                        # One start for each turn of the loop: when the processor is the limit, more in flight would
                        # only make each turn longer, and a reader's miss takes a dozen turns.
                        await asyncio.sleep(0)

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

    async def _load(self, file: File, block: int) -> None:
        try:
            if not await self._destination.load(file, block):
                self.stopped_by = CacheFull("the cache has no more room")
                return
        except StokerError as error:
            self._fail(file, error)
            return
        self._in_a_row = 0
        self.cached.count(file, [block])

    def _fail(self, file: File, error: StokerError) -> None:
        if file.id not in self._failed:
            self._failed.add(file.id)
            self.failures += 1
            self.first_failure = self.first_failure or f"{file.stored.key[:_SHOWN_LENGTH]}: {error}"
            self._in_a_row += not isinstance(error, VersionGone)
            if self._in_a_row >= _MAX_FAILURES_IN_A_ROW:
                self.stopped_by = error
