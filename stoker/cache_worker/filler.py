"""The read path of a miss: this node's cache, then the source, once however many wait."""

import asyncio
import contextlib
from collections.abc import Callable

from stoker.api.errors import AccessDenied, StokerError
from stoker.cache_worker.cache import Cache
from stoker.cache_worker.gate import Gate, Urgency
from stoker.cache_worker.read_ahead import MAX_WINDOW, ReadAhead
from stoker.cache_worker.single_flight import SingleFlight
from stoker.cache_worker.snapshot import Snapshot
from stoker.catalog.tree import File
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length
from stoker.protocol.process import spawn
from stoker.protocol.worker_messages import Located

_MAX_AHEAD = 256
"""Blocks wanted by read-ahead at one time, over all files."""


class Filler:
    def __init__(self, cache: Cache, gate: Gate, is_current: Callable[[Snapshot, File], bool]) -> None:
        self.cache = cache
        self.fetches = self.fetched_bytes = 0
        self.problem: StokerError | None = None
        """Set while the store refuses the credentials."""
        self._gate = gate
        self._is_current = is_current
        self._flights: SingleFlight[Located | bytes] = SingleFlight()
        self._read_ahead = ReadAhead()
        self._ahead: dict[tuple[bytes, int], asyncio.Task[None]] = {}

    async def get(self, snapshot: Snapshot, file: File, block: int, urgency: Urgency) -> Located | bytes:
        """Where the block is in the cache, or its bytes if the cache cannot take it."""
        await self.cache.loaded()
        key = (file.id, block)
        if located := self.cache.find(file, block):
            return located
        # The gate comes before the flight, so a reader never joins one that is still queueing at a lower urgency.
        passage = self._gate.passage(urgency, block_length(file.stored.size, block))
        async with contextlib.nullcontext() if key in self._flights else passage:
            return await self._flights.do(key, lambda: self._fill(snapshot, file, block, urgency))

    async def get_bytes(self, snapshot: Snapshot, file: File, block: int) -> bytes:
        """For a reader who cannot open the cache's files."""
        length = block_length(file.stored.size, block)
        async with self._gate.passage(Urgency.DEMAND, length):
            located = self.cache.find(file, block)
            return (located and await self.cache.read(located, length)) or await self._fetch(snapshot, file, block)

    def read_ahead(self, snapshot: Snapshot, file: File, block: int) -> None:
        if file.stored.size <= BLOCK_SIZE:
            return
        room = self.cache.read_ahead_room(file, MAX_WINDOW)
        for ahead in self._read_ahead.after(file.id, block, block_count(file.stored.size), room):
            key = (file.id, ahead)
            if key not in self._ahead and len(self._ahead) < _MAX_AHEAD and not self.cache.find(file, ahead):
                self._ahead[key] = spawn(self._get_ahead(snapshot, file, ahead))

    def close(self) -> None:
        for task in self._ahead.values():
            task.cancel()
        self._flights.cancel()

    async def _get_ahead(self, snapshot: Snapshot, file: File, block: int) -> None:
        try:
            await self.get(snapshot, file, block, Urgency.READ_AHEAD)
        except StokerError:
            pass  # a reader who gets this far will be told
        finally:
            del self._ahead[file.id, block]

    async def _fill(self, snapshot: Snapshot, file: File, block: int, urgency: Urgency) -> Located | bytes:
        if located := self.cache.find(file, block):  # filled while this waited at the gate
            return located
        data = await self._fetch(snapshot, file, block)
        current, may_roll = self._is_current(snapshot, file), urgency is not Urgency.PRELOAD
        return await self.cache.put(file, block, data, current, may_roll) or data

    async def _fetch(self, snapshot: Snapshot, file: File, block: int) -> bytes:
        source = await snapshot.source()
        try:
            data = await source.read(file.stored, block * BLOCK_SIZE, block_length(file.stored.size, block))
        except AccessDenied as error:
            self.problem = error
            raise
        self.problem = None
        self.fetches += 1
        self.fetched_bytes += len(data)
        return data
