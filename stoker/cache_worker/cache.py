"""One dataset's cache on this node, across the tiers: where a block is, and where a new one goes."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence

from stoker.cache_worker.eviction import Standing, charge, rolling_area
from stoker.cache_worker.shelf import Shelf, block_key
from stoker.cache_worker.single_flight import SingleFlight
from stoker.cache_worker.tier import Tier
from stoker.catalog.tree import File
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.worker_messages import Located

log = logging.getLogger(__name__)

_COMPLAINT_SECONDS = 60


class Cache:
    def __init__(self, uid: str, tiers: Sequence[Tier]) -> None:
        self.tiers = tiers
        self.shelves = [tier.shelf(uid) for tier in tiers]
        self._beginning: SingleFlight[None] = SingleFlight()
        self._complained = -float(_COMPLAINT_SECONDS)

    async def loaded(self) -> None:
        for tier in self.tiers:
            await tier.loaded.wait()

    def find(self, file: File, block: int) -> Located | None:
        for index, shelf in enumerate(self.shelves):
            sparse = shelf.sparse.get(file.id)
            if (not sparse or sparse.has(block)) and shelf.holds(file.id):
                shelf.touch(file.id)
                return Located(index, shelf.name(file.id), block * BLOCK_SIZE)
            if file.id in shelf.block_files and shelf.holds(key := block_key(file.id, block)):
                shelf.touch(key)
                return Located(index, shelf.name(key), 0)
        return None

    def missing_blocks(self, file: File) -> Iterator[int]:
        if not any(file.id not in shelf.sparse and shelf.holds(file.id) for shelf in self.shelves):
            yield from (block for block in range(block_count(file.stored.size)) if not self.find(file, block))
        else:
            self.touch(file.id)

    def cached_bytes_of(self, file: File) -> int:
        size = file.stored.size
        return size - sum(block_length(size, block) for block in self.missing_blocks(file))

    async def read(self, located: Located, length: int) -> bytes | None:
        def read() -> bytes:
            file = Descriptor(os.open(f"{self.shelves[located.cache_dir].directory}/{located.name}", os.O_RDONLY))
            return os.pread(file.fd, length, located.offset)

        try:
            data = await asyncio.to_thread(read)
        except OSError:
            return None
        return data if len(data) == length else None

    async def put(self, file: File, block: int, data: bytes, current: bool, may_roll: bool) -> Located | None:
        """None if the block found no room, or the disk failed: the reader is then served from memory.

        `current` says that the file is in the newest snapshot.
        """
        try:
            if file.stored.size <= BLOCK_SIZE:
                await self._put_file(file.id, data, current, may_roll)
            elif shelf := await self._sparse_shelf(file, current):
                await shelf.write_sparse(file.id, block, data)
                self.tiers[self.shelves.index(shelf)].mark_dirty()
            else:
                await self._put_file(block_key(file.id, block), data, current, may_roll)
        except OSError as error:
            self._complain(error)
        return self.find(file, block)

    def touch(self, object_id: bytes) -> None:
        for shelf in self.shelves:
            shelf.touch(object_id)

    def confirm(self, object_id: bytes, size: int) -> None:
        """This object is in the newest snapshot."""
        for shelf in self.shelves:
            blocks = range(block_count(size) if object_id in shelf.block_files else 0)
            for key in (object_id, *(block_key(object_id, block) for block in blocks)):
                if key in shelf.queues[Standing.OBSOLETE]:
                    shelf.move(key, Standing.OBSOLETE, Standing.IDLE)

    def demote(self, to: Standing) -> None:
        for shelf in self.shelves:
            shelf.demote(to)

    @property
    def has_unconfirmed(self) -> bool:
        return any(shelf.queues[Standing.OBSOLETE] for shelf in self.shelves)

    def fits(self, files: int, total_bytes: int) -> bool:
        """Whether a whole dataset could be kept, allowing each file the half page that it wastes on average."""
        room = sum(tier.room_to_keep for tier in self.tiers)
        return total_bytes + files * charge(1) // 2 <= room + sum(s.charges[Standing.KEPT] for s in self.shelves)

    def read_ahead_room(self, file: File, window: int) -> int | None:
        """The space there is for blocks fetched early, or None if they will be kept anyway."""
        if any(file.id in shelf.sparse for shelf in self.shelves):
            return None
        if any(tier.room_to_keep >= window * charge(BLOCK_SIZE) for tier in self.tiers):
            return None
        return rolling_area(self.tiers[-1].capacity, charge(BLOCK_SIZE)) // 2

    def usage(self) -> tuple[int, int]:
        """Whole files, and bytes, of the newest snapshot."""
        files = size = 0
        for shelf in self.shelves:
            filling = [each for key, each in shelf.sparse.items() if key not in shelf.queues[Standing.OBSOLETE]]
            files += sum(shelf.objects[Standing.IDLE :]) - len(filling)
            size += sum(shelf.sizes[Standing.IDLE :]) - sum(each.missing for each in filling)
        return files, size

    def _place_to_keep(self, size: int) -> int | None:
        return next((index for index, tier in enumerate(self.tiers) if tier.room_to_keep >= charge(size)), None)

    async def _put_file(self, key: bytes, data: bytes, current: bool, may_roll: bool) -> None:
        index, standing = self._place_to_keep(len(data)), Standing.KEPT
        if index is None:
            index, standing = len(self.tiers) - 1, Standing.ROLLING
            if not may_roll or charge(len(data)) > self.tiers[index].capacity // 2:
                return
        async with self.tiers[index].reserve(charge(len(data)), standing) as granted:
            if granted:
                await self.shelves[index].write(key, data, standing if current else Standing.OBSOLETE)

    async def _sparse_shelf(self, file: File, current: bool) -> Shelf | None:
        """Where the object is being filled in place. That takes room for all of it, from its first block on."""
        if not any(file.id in shelf.sparse or file.id in shelf.block_files for shelf in self.shelves):
            await self._beginning.do(file.id, lambda: self._begin_sparse(file, current))
        return next((shelf for shelf in self.shelves if file.id in shelf.sparse), None)

    async def _begin_sparse(self, file: File, current: bool) -> None:
        index = self._place_to_keep(file.stored.size)
        if index is not None:
            async with self.tiers[index].reserve(charge(file.stored.size), Standing.KEPT) as granted:
                if granted:
                    standing = Standing.KEPT if current else Standing.OBSOLETE
                    self.shelves[index].begin_sparse(file.id, file.stored.size, standing)

    def _complain(self, error: OSError) -> None:
        if time.monotonic() - self._complained > _COMPLAINT_SECONDS:
            self._complained = time.monotonic()
            log.warning("cannot write to the cache, so reads are passing it by: %s", error)
        if isinstance(error, FileNotFoundError):  # the directory was wiped
            for shelf in self.shelves:
                with contextlib.suppress(OSError):
                    shelf.make_directories()
