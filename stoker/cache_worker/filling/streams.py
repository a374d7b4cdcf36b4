"""Fetching ahead of those who read large files in sequence."""

import asyncio

from stoker.api.errors import StokerError
from stoker.api.objects import File
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.filling.gate import Urgency
from stoker.cache_worker.filling.read_ahead import MAX_WINDOW, ReadAhead
from stoker.cache_worker.tiers.eviction import Standing, charge
from stoker.protocol.cache_files import BLOCK_SIZE, block_count
from stoker.protocol.process import spawn

_MAX_AHEAD = 256
"""Blocks wanted at one time, over all files."""


class Streams:
    def __init__(self, filler: Filler) -> None:
        self._filler = filler
        self._read_ahead = ReadAhead()
        self._wanted: dict[tuple[bytes, int], asyncio.Task[None]] = {}

    def reading(self, file: File, block: int) -> None:
        if file.stored.size > BLOCK_SIZE:
            for ahead in self._read_ahead.after(file.id, block, block_count(file.stored.size), self._room(file)):
                self.want(file, ahead)

    def want(self, file: File, block: int) -> None:
        key = (file.id, block)
        if key not in self._wanted and len(self._wanted) < _MAX_AHEAD:
            copy = next(self._filler.cache.copies(file, block), None)
            if not copy or not copy.is_whole:
                self._wanted[key] = spawn(self._get(file, block))

    def close(self) -> None:
        for task in self._wanted.values():
            task.cancel()

    def _room(self, file: File) -> int | None:
        """The space there is for blocks fetched early, or None if they will be kept anyway."""
        cache = self._filler.cache
        wanted = Standing.KEPT if self._filler.share.owns_whole(file) else Standing.SPARE
        filling = any(file.id in shelf.sparse for shelf in cache.shelves)
        if filling or cache.space.room(wanted) >= MAX_WINDOW * charge(BLOCK_SIZE):
            return None
        return cache.space.rolling_area // 2

    async def _get(self, file: File, block: int) -> None:
        try:
            await self._filler.get(file, block, Urgency.READ_AHEAD)
        except StokerError:
            pass  # a reader who gets this far will be told
        finally:
            del self._wanted[file.id, block]
