"""Leaves what was written in the cache, under its new version's id, and gives each block to its owners."""

import asyncio
import contextlib
from collections.abc import Iterable
from pathlib import Path

from stoker.api.objects import File
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.tiers.eviction import Standing
from stoker.cache_worker.tiers.payload import FilePart
from stoker.cache_worker.writing.draft import Draft
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length
from stoker.protocol.process import spawn

HANDING_SECONDS = 2
"""How long a close waits for the owners. What they lack by then follows in the background."""
_AT_ONCE = 4


class Keeping:
    def __init__(self, filler: Filler) -> None:
        self._filler, self._cache = filler, filler.cache
        self._tasks: set[asyncio.Task[None]] = set()

    async def published(self, draft: Draft, file: File, old: File | None) -> None:
        """Nothing will write to the draft again."""
        old = None if old and old.id == file.id else old
        if draft.is_whole:
            self.evict(old)
            await self.adopt(file, draft.path)
        elif old:
            for block in range(block_count(file.stored.size)):
                await self._keep_block(draft, file, old, block)
            self.evict(old)

    async def adopt(self, file: File, path: Path) -> None:
        await self._cache.adopt(
            file, str(path), Standing.KEPT if self._filler.share.owns_whole(file) else Standing.SPARE
        )

    def copied(self, old: File, file: File) -> None:
        """The same bytes have a new name or version."""
        if old.id != file.id:
            for copy in self._cache.files_of(old):
                self._cache.rename(copy, file.id)

    async def hand_on(self, *files: File) -> None:
        if self._filler.share.roster.others:
            self._tasks.add(task := spawn(self._hand(files)))
            task.add_done_callback(self._tasks.discard)
            await asyncio.wait([task], timeout=HANDING_SECONDS)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _keep_block(self, draft: Draft, file: File, old: File, block: int) -> None:
        length = block_length(file.stored.size, block)
        part: FilePart | None = FilePart(draft.file, block * BLOCK_SIZE, length)
        if not draft.holds(block):
            if length != block_length(old.stored.size, block):
                return
            alone = [copy for copy in self._cache.copies(old, block) if not copy.is_whole]
            if alone and file.stored.size > BLOCK_SIZE:
                self._cache.rename(alone[0], file.id)
                return
            part = self._cache.open(old, block)
        if part:
            wanted = Standing.KEPT if self._filler.share.owns(file, block) else Standing.SPARE
            await self._cache.put(file, block, part, wanted, whole=False, for_reader=False)

    async def _hand(self, files: Iterable[File]) -> None:
        blocks = ((file, block) for file in files for block in range(block_count(file.stored.size)))

        async def work() -> None:
            for file, block in blocks:
                if self._cache.find(file, block, touch=False):
                    await self._filler.replication.hand(file, block)
                    if self._filler.share.owns(file, block):
                        await self._filler.keep(file, block)

        await asyncio.gather(*(work() for _ in range(_AT_ONCE)))

    def evict(self, file: File | None) -> None:
        for copy in self._cache.files_of(file) if file else ():
            with contextlib.suppress(OSError):
                copy.evict()
