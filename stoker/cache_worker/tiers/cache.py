"""One dataset's cache on this node, across the tiers: where a block is, and putting it there.

A large object is held in two ways. A whole file, sparse while it fills, is what passthrough needs, and is evicted as
one. Block files are for an object that does not fit, and for the blocks that this node owns of an object it shares.
"""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stoker.api.objects import File
from stoker.cache_worker.single_flight import SingleFlight
from stoker.cache_worker.tiers.allotment import Allotment, Place
from stoker.cache_worker.tiers.eviction import Standing, charge
from stoker.cache_worker.tiers.payload import FilePart, Payload
from stoker.cache_worker.tiers.shelf import Shelf, WriteMany, block_key
from stoker.cache_worker.tiers.tier import Tier
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length, block_name, object_name
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.stamps import looks_whole
from stoker.protocol.worker_messages import Located

log = logging.getLogger(__name__)

SAFE = (Standing.KEPT, Standing.IDLE)
"""The standings of a copy that others may rely on."""
_COMPLAINT_SECONDS = 60


class Copy(NamedTuple):
    tier: int
    shelf: Shelf
    key: bytes
    standing: Standing

    @property
    def is_whole(self) -> bool:
        return len(self.key) == 16

    def move(self, to: Standing) -> None:
        self.shelf.move(self.key, self.standing, to)

    def evict(self) -> int:
        size = self.shelf.queues[self.standing][self.key]
        size -= sparse.missing if (sparse := self.shelf.sparse.get(self.key)) else 0
        self.shelf.evict(self.key, self.standing)
        return size


class Cache:
    def __init__(self, uid: str, tiers: Sequence[Tier]) -> None:
        self.tiers = tiers
        self.space = Allotment(uid, tiers)
        self.shelves = self.space.shelves
        self._writing: SingleFlight[None] = SingleFlight()
        self._pins: dict[bytes, list[int]] = {}
        self._complained = self._overflowed = -float(_COMPLAINT_SECONDS)

    @property
    def is_full(self) -> bool:
        return time.monotonic() - max(self._complained, self._overflowed) < _COMPLAINT_SECONDS

    @property
    def is_slow_in_coming(self) -> bool:
        return any(tier.is_large and not tier.loaded.is_set() for tier in self.tiers)

    async def loaded(self) -> None:
        for tier in self.tiers:
            await tier.loaded.wait()

    def close(self) -> None:
        self._writing.cancel()

    def copies(self, file: File, block: int) -> Iterator[Copy]:
        """By the ledger alone, a whole file first."""
        for tier, shelf in enumerate(self.shelves):
            standing, sparse = shelf.standing(file.id), shelf.sparse.get(file.id)
            if standing is not None and (not sparse or sparse.has(block)):
                yield Copy(tier, shelf, file.id, standing)
        for tier, shelf in enumerate(self.shelves):
            if file.id in shelf.block_files and (standing := shelf.standing(block_key(file.id, block))) is not None:
                yield Copy(tier, shelf, block_key(file.id, block), standing)

    def has_any(self, file: File) -> bool:
        return any(file.id in shelf.block_files or shelf.standing(file.id) is not None for shelf in self.shelves)

    def files_of(self, file: File) -> list[Copy]:
        found = []
        for tier, shelf in enumerate(self.shelves):
            blocks = range(block_count(file.stored.size) if file.id in shelf.block_files else 0)
            for key in (file.id, *(block_key(file.id, block) for block in blocks)):
                if (standing := shelf.standing(key)) is not None:
                    found.append(Copy(tier, shelf, key, standing))
        return found

    def everything(self) -> Iterator[Copy]:
        """The caller may take its time."""
        for tier, shelf in enumerate(self.shelves):
            for key in [key for queue in shelf.queues for key in queue]:
                if (standing := shelf.standing(key)) is not None:
                    yield Copy(tier, shelf, key, standing)

    def find(self, file: File, block: int, touch: bool = True) -> Located | None:
        """Checked against the disk."""
        for copy in self.copies(file, block):
            if copy.shelf.holds(copy.key):
                if touch:
                    copy.shelf.touch(copy.key)
                return Located(copy.tier, copy.shelf.name(copy.key), block * BLOCK_SIZE * copy.is_whole)
        return None

    def open(self, file: File, block: int, touch: bool = True) -> FilePart | None:
        with contextlib.suppress(OSError):
            if located := self.find(file, block, touch):
                opened = os.open(f"{self.shelves[located.cache_dir].directory}/{located.name}", os.O_RDONLY)
                return FilePart(Descriptor(opened), located.offset, block_length(file.stored.size, block))
        return None

    def open_whole(self, file: File) -> Descriptor | None:
        copy = next(self.copies(file, 0), None)
        if copy and copy.is_whole and file.id not in copy.shelf.sparse and copy.shelf.holds(copy.key):
            copy.shelf.touch(copy.key)
            with contextlib.suppress(OSError):
                return Descriptor(os.open(f"{copy.shelf.directory}/{object_name(file.id)}", os.O_RDONLY))
        return None

    def open_unlisted(self, file: File, block: int) -> FilePart | None:
        """Without the ledger, as a server would."""
        size, length = file.stored.size, block_length(file.stored.size, block)
        names = ((object_name(file.id), size, block * BLOCK_SIZE), (block_name(file.id, block), length, 0))
        for shelf, (name, expected, offset) in itertools.product(self.shelves, names):
            with contextlib.suppress(OSError):
                opened = Descriptor(os.open(f"{shelf.directory}/{name}", os.O_RDONLY))
                if looks_whole(os.fstat(opened.fd), expected):
                    return FilePart(opened, offset, length)
        return None

    def is_kept(self, file: File, block: int) -> bool:
        """Whether a copy is on disk that is neither spare nor passing through. Asking counts as a use."""
        for copy in self.copies(file, block):
            if copy.standing in SAFE and copy.shelf.holds(copy.key):
                copy.shelf.touch(copy.key)
                return True
        return False

    async def keep(self, file: File, block: int, whole: bool) -> bool:
        """Make a cached block safe, if there is room. `whole` says that all of the object is this node's to keep."""
        if self.is_kept(file, block):
            return True
        for copy in self.copies(file, block):
            if whole or not copy.is_whole or file.stored.size <= BLOCK_SIZE:
                size = copy.shelf.queues[copy.standing][copy.key]
                if self.space.has_room(copy.tier, size, Standing.KEPT):
                    copy.move(Standing.KEPT)
                return self.is_kept(file, block)
        if part := self.open(file, block):
            await self.put(file, block, part, Standing.KEPT, whole=False, for_reader=False)
        return self.is_kept(file, block)

    async def put(
        self, file: File, block: int, payload: Payload, wanted: Standing, whole: bool, for_reader: bool
    ) -> None:
        """Stores nothing if there is no room or the disk fails. With `whole`, a large object may get one file."""
        size = file.stored.size
        if whole and await self.begin_whole(file, wanted):
            await self.put_in_whole(file, block, payload)
            return
        key = file.id if size <= BLOCK_SIZE else block_key(file.id, block)

        async def write() -> None:
            length, pinned = block_length(size, block), self._is_pinned(file, block)
            if self._has(key):
                return
            place = self.space.place(length, wanted, for_reader, pinned)
            if wanted is Standing.KEPT and (not place or place.standing is not wanted):
                self._overflowed = time.monotonic()
            if place:
                async with self.space.reserve(place, length) as granted:
                    if granted:
                        await self.shelves[place.tier].write(key, payload, length, place.standing)
                        self._settle_if_unpinned(file, place.standing)

        with self._tolerating_the_disk():
            await self._writing.do(key, write)

    async def put_many(self, files: Sequence[File], write: WriteMany, is_wanted: Callable[[bytes], bool]) -> None:
        """Small files, to be kept. Stores none if no one tier has room for all, or the disk fails."""
        sizes = {file.id: file.stored.size for file in files}
        total = sum(map(charge, sizes.values()))

        def is_missing(object_id: bytes) -> bool:
            return is_wanted(object_id) and not self._has(object_id)

        async def write_all() -> None:
            if place := self.space.place(total, Standing.KEPT, for_reader=False, pinned=False):
                async with self.space.reserve(place, total) as granted:
                    if granted:
                        await self.shelves[place.tier].write_many(sizes, write, is_missing)

        with self._tolerating_the_disk():
            await self._writing.do(write, write_all)

    async def begin_whole(self, file: File, wanted: Standing) -> bool:
        """Whether a large object has a file that is being filled. That takes room for all of it from the start."""
        size = file.stored.size

        async def begin() -> None:
            pinned = self._is_pinned(file, block_count(size) - 1)
            place = self.space.place(size, wanted, self.space.policy.lru, pinned)
            if place and place.standing is not Standing.ROLLING:
                async with self.space.reserve(place, size) as granted:
                    if granted:
                        self.shelves[place.tier].begin_sparse(file.id, size, place.standing)
                        self._settle_if_unpinned(file, place.standing)

        if size > BLOCK_SIZE and not self._has(file.id):
            with self._tolerating_the_disk():
                await self._writing.do(file.id, begin)
        return any(file.id in shelf.sparse for shelf in self.shelves)

    async def put_in_whole(self, file: File, block: int, payload: Payload) -> None:
        async def write() -> None:
            for tier, shelf in zip(self.tiers, self.shelves, strict=True):
                if file.id in shelf.sparse and not shelf.sparse[file.id].has(block):
                    await shelf.write_sparse(file.id, block, payload)
                    tier.mark_dirty()
                    if file.id not in shelf.sparse and shelf.standing(file.id) in SAFE:
                        for copy in self.files_of(file):
                            if not copy.is_whole:
                                copy.evict()

        with self._tolerating_the_disk():
            await self._writing.do((file.id, block), write)

    async def adopt(self, file: File, path: str, wanted: Standing) -> None:
        """Make a finished file on the last tier's disk a cache file too, if there is room. It must never change."""
        size = file.stored.size

        async def link() -> None:
            place = Place(-1, wanted if self.space.has_room(-1, size, wanted) else Standing.ROLLING)
            async with self.space.reserve(place, size) as granted:
                if granted and not self._has(file.id):
                    self.shelves[-1].link(file.id, path, size, place.standing)

        if size:
            with self._tolerating_the_disk():
                await self._writing.do(file.id, link)

    def rename(self, copy: Copy, object_id: bytes) -> None:
        """The same bytes are another object's now."""
        key = object_id + copy.key[16:]
        if copy.key not in copy.shelf.sparse and copy.standing is not Standing.AHEAD and not self._has(key):
            with self._tolerating_the_disk():
                copy.shelf.rename(copy.key, key, copy.standing)
                self.tiers[copy.tier].mark_dirty()

    def touch(self, object_id: bytes) -> None:
        for shelf in self.shelves:
            shelf.touch(object_id)

    def pin(self, file: File, blocks: int) -> None:
        """Hold on to a file's first blocks, those that are here and those to come, until `unpin`."""
        self._pins.setdefault(file.id, []).append(blocks)
        for copy in self.files_of(file):
            last = block_count(file.stored.size) - 1 if copy.is_whole else int.from_bytes(copy.key[16:])
            if last < blocks and copy.standing in (Standing.SPARE, Standing.ROLLING):
                copy.move(Standing.AHEAD)
            else:
                copy.shelf.touch(copy.key)

    def unpin(self, file: File, blocks: int) -> None:
        self._pins[file.id].remove(blocks)
        if not self._pins[file.id]:
            del self._pins[file.id]
            self._settle_if_unpinned(file, Standing.AHEAD)

    def usage(self) -> tuple[int, int]:
        """Whole files, and bytes, that are not obsolete."""
        files = size = 0
        for shelf in self.shelves:
            filling = [each for key, each in shelf.sparse.items() if key not in shelf.queues[Standing.OBSOLETE]]
            files += sum(shelf.objects[Standing.SPARE :]) - len(filling)
            size += sum(shelf.sizes[Standing.SPARE :]) - sum(each.missing for each in filling)
        return files, size

    def _has(self, key: bytes) -> bool:
        return any(shelf.holds(key) for shelf in self.shelves)

    def _is_pinned(self, file: File, block: int) -> bool:
        return block < max(self._pins.get(file.id, (0,)))

    def _settle_if_unpinned(self, file: File, standing: Standing) -> None:
        if standing is Standing.AHEAD and file.id not in self._pins:
            for copy in self.files_of(file):
                if copy.standing is Standing.AHEAD:
                    stays = self.space.has_room(copy.tier, copy.shelf.queues[standing][copy.key], Standing.SPARE)
                    copy.move(Standing.SPARE if stays else Standing.ROLLING)

    @contextlib.contextmanager
    def _tolerating_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if time.monotonic() - self._complained > _COMPLAINT_SECONDS:
                self._complained = time.monotonic()
                log.warning("cannot write to the cache, so reads are passing it by: %s", error)
            if isinstance(error, FileNotFoundError):  # the directory was wiped
                for tier in self.tiers:
                    tier.mend()
