"""Passes over a dataset's cache in the background, each only when something has changed that calls for it."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from stoker.api.errors import NotFound
from stoker.api.objects import File
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.filling.replication import AT_ONCE
from stoker.cache_worker.pacing import paced
from stoker.cache_worker.snapshots.series import Series
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.cache_worker.tiers.cache import SAFE
from stoker.cache_worker.tiers.eviction import Standing
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length

_BLOCKS_AT_ONCE = 1000
_REST = 10
"""After a pass, this many times its duration goes by before the next of its kind."""
_LOOK_SECONDS = 0.25
_GONE = (sqlite3.Error, NotFound)
"""What a walk meets when its snapshot is dropped or damaged meanwhile."""


@dataclass
class Census:
    files: int = 0
    bytes: int = 0
    owned_bytes: int = 0


class Upkeep:
    def __init__(self, filler: Filler, series: Series) -> None:
        self._filler = filler
        self._cache, self._share = filler.cache, filler.share
        self._series = series
        self._swept: Hashable = None
        self._censuses: dict[str, Census] = {}

    async def run(self) -> None:
        await self._cache.loaded()
        await asyncio.gather(
            self._repeat(self._wanted, self._sweep),
            self._repeat(self._membership, self._hand_over),
            self._repeat(self._contents, self._count),
        )

    def census(self, snapshot: Snapshot) -> Census:
        if self._ledger_suffices():
            files, size = self._cache.usage()
            return Census(files + (snapshot.tree.summary.empty_files if snapshot.is_here else 0), size, size)
        return self._censuses.get(snapshot.id, Census())

    async def _repeat(self, state: Callable[[], Hashable], work: Callable[[], Awaitable[None]]) -> None:
        done: Hashable = None
        while True:
            started = time.monotonic()
            if (now := state()) and now != done:
                with contextlib.suppress(*_GONE):
                    await work()
                    done = now
            await asyncio.sleep(_LOOK_SECONDS + min(_REST * (time.monotonic() - started), 60))

    def _wanted(self) -> tuple[Snapshot, ...]:
        """Nothing until all of them can be walked."""
        wanted = tuple(self._series.wanted())
        return wanted if self._series.current and all(each.sealed.is_set() for each in wanted) else ()

    def _ledger_suffices(self) -> bool:
        """Whether all that is not obsolete is of one snapshot, and is here once."""
        if self._share.roster.others or self._series.config.consistency == "Live":
            return False
        wanted = tuple(self._series.wanted())
        doubled = any(shelf.block_files and shelf.sparse for shelf in self._cache.shelves)
        return len(wanted) == 1 and self._swept in (None, wanted) and not doubled

    def _membership(self) -> Hashable:
        roster, config = self._share.roster, self._series.config
        if not self._swept or not self._wanted():
            return None
        answering = tuple(map(roster.answers, roster.placement.owners))
        return roster.placement, answering, config.cache.replicas, self._filler.replication.missed

    def _contents(self) -> Hashable:
        if self._ledger_suffices():
            return None
        wanted = [(each, each.info.files, each.is_here) for each in self._series.wanted()]
        return *wanted, *(shelf.changes for shelf in self._cache.shelves), self._share.roster.placement

    async def _sweep(self) -> None:
        """Files of the wanted snapshots stop being obsolete, and all others become so."""
        wanted, shelves = self._wanted(), self._cache.shelves
        unseen = {key[:16] for shelf in shelves for queue in shelf.queues for key in queue}
        found = Standing.IDLE if self._share.roster.me.weight else Standing.SPARE
        for snapshot in wanted:
            async for file in paced(snapshot.tree.walk() if unseen else ()):
                if file.id in unseen:
                    unseen.remove(file.id)
                    for copy in self._cache.files_of(file):
                        if copy.standing is Standing.OBSOLETE:
                            copy.move(found)
        for shelf in shelves if unseen else ():
            for standing in (Standing.SPARE, Standing.IDLE, Standing.ROLLING, Standing.KEPT):
                async for key in paced(list(shelf.queues[standing])):
                    if key[:16] in unseen and key in shelf.queues[standing]:
                        shelf.move(key, standing, Standing.OBSOLETE)
        self._swept = wanted

    async def _hand_over(self) -> None:
        """Keep what this worker now owns, and see that the other owners have it. Only then does a copy become spare."""
        slots = asyncio.Semaphore(AT_ONCE)
        async with asyncio.TaskGroup() as group:
            for snapshot in self._wanted() if any(any(shelf.charges) for shelf in self._cache.shelves) else ():
                with contextlib.suppress(*_GONE):
                    async for file in paced(snapshot.tree.walk()):
                        if self._needs_handing(file):
                            await slots.acquire()
                            group.create_task(self._hand(file)).add_done_callback(lambda _: slots.release())

    def _needs_handing(self, file: File) -> bool:
        standings = [copy.standing for copy in self._cache.files_of(file)]
        if not self._share.roster.others:
            return Standing.SPARE in standings
        if not standings or file.stored.size > BLOCK_SIZE:
            return bool(standings)
        if standings[0] not in SAFE:
            return self._share.owns(file, 0)
        return self._share.copies > 1 or not self._share.owns(file, 0)

    async def _hand(self, file: File) -> None:
        cache, share, spare = self._cache, self._share, set[int]()
        for block in range(block_count(file.stored.size)):
            copies = list(cache.copies(file, block))
            owned, safe = share.owns(file, block), any(copy.standing in SAFE for copy in copies)
            if owned and copies and not safe:
                safe = await self._filler.keep(file, block)
            handed = not safe or await self._filler.replication.hand(file, block)
            if handed and (not owned or not copies or any(not copy.is_whole for copy in copies)):
                spare.add(block)  # as far as a whole file goes
            for copy in list(cache.copies(file, block)) if handed and not owned else ():
                if copy.standing in SAFE and not copy.is_whole:
                    copy.move(Standing.SPARE)
        if len(spare) == block_count(file.stored.size) and not share.owns_whole(file):
            for copy in cache.files_of(file):
                if copy.is_whole and copy.standing in SAFE:
                    copy.move(Standing.SPARE)

    async def _count(self) -> None:
        censuses, me = {}, self._share.roster.me
        for snapshot in [each for each in self._series.wanted() if each.is_here]:
            census = censuses[snapshot.id] = Census()
            async for file in paced(snapshot.tree.walk()):
                size, held = file.stored.size, 0
                for block in range(block_count(size) if self._cache.has_any(file) else 0):
                    if block % _BLOCKS_AT_ONCE == _BLOCKS_AT_ONCE - 1:
                        await asyncio.sleep(0)
                    if next(self._cache.copies(file, block), None):
                        held += block_length(size, block)
                        census.owned_bytes += block_length(size, block) * (self._share.owners(file, block)[:1] == [me])
                census.files += held == size
                census.bytes += held
        self._censuses = censuses
