"""A file's bytes while they differ from the store's, or must outlast them.

It starts as a hole of its base's size, and a block of the base is copied in only when it is touched. So appending to a
large file costs its last block. The record says so before each step that depends on it.
"""

import asyncio
import contextlib
import errno
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stoker.api.errors import BadInput, Refusal, VersionGone
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.single_flight import SingleFlight
from stoker.cache_worker.tiers.payload import FilePart, write_all
from stoker.cache_worker.writing.nodes import Node, Nodes
from stoker.cache_worker.writing.staging import Staging
from stoker.protocol.cache_files import BLOCK_SIZE, block_count
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.quarantine import is_memory_file

_FILLS_AT_ONCE = 4


class Draft:
    def __init__(self, node: Node, nodes: Nodes, folder: Path, staging: Staging, filler: Filler) -> None:
        """Takes up the one that the record has, or starts one."""
        self._node, self._staging, self._filler = node, staging, filler
        self._save: Callable[[], None] = partial(nodes.save, node)
        self._filling: SingleFlight[None] = SingleFlight()
        self._resizing = asyncio.Lock()
        self._is_dropped = False
        self.path = folder / str(node.record.id)
        record = self._record = node.record
        if not record.has_draft:
            self.path.unlink(missing_ok=True)  # never the same inode again: it may be a cache file by now
        self.file = Descriptor(os.open(self.path, os.O_RDWR | (0 if record.has_draft else os.O_CREAT), 0o644))
        if not record.has_draft:
            record.inherited, record.filled, record.changed, record.overwritten = node.size, set(), set(), False
            os.ftruncate(self.file.fd, record.inherited)
            record.has_draft = True
        self.size = os.fstat(self.file.fd).st_size
        self._reserved = set(record.filled)
        staging.note(self.path, self._footprint(self.size))

    @property
    def is_whole(self) -> bool:
        return not self._holes(0, self.size)

    @property
    def appended(self) -> int:
        """The bytes that were added to the base, if nothing else was done to it."""
        record = self._record
        is_intact = record.base and record.base.size == record.inherited and not record.overwritten
        return self.size - record.inherited if is_intact else 0

    def is_unchanged(self, offset: int, length: int) -> bool:
        return offset + length <= self._record.inherited and self._record.changed.isdisjoint(_blocks(offset, length))

    def holds(self, block: int) -> bool:
        return not self._holes(block * BLOCK_SIZE, 1)

    async def read(self, offset: int, length: int) -> bytes:
        length = max(min(length, self.size - offset), 0)
        await self.fill(offset, length)
        return await asyncio.to_thread(os.pread, self.file.fd, length, offset)

    async def write(self, offset: int, data: bytes | FilePart, write_through: bool) -> None:
        """With `write_through` the disk starts on it at once, so that a later sync has little left to do."""
        length = data.length if isinstance(data, FilePart) else len(data)
        await self._change(offset, length)
        if offset + length > self.size:
            await self._reserve(offset + length)
        try:
            if isinstance(data, FilePart):
                await asyncio.to_thread(self._take, data, offset, write_through)
            else:
                write_all(self.file, data, offset)
        finally:
            self.size = os.fstat(self.file.fd).st_size

    async def truncate(self, size: int) -> None:
        record = self._record
        if size < record.inherited:
            await self._change(size - 1, bool(size % BLOCK_SIZE))
            record.inherited = size
            record.filled, record.changed, self._reserved = (
                {block for block in blocks if block < block_count(size)}
                for blocks in (record.filled, record.changed, self._reserved)
            )
            self._save()
        await self._reserve(size)
        os.ftruncate(self.file.fd, size)
        self.size = size

    async def fill(self, offset: int, length: int) -> None:
        holes = self._holes(offset, length)
        for start in range(0, len(holes), _FILLS_AT_ONCE):
            some = holes[start : start + _FILLS_AT_ONCE]
            await asyncio.gather(*(self._filling.do(block, partial(self._fill, block)) for block in some))

    async def stand_alone(self) -> None:
        """Need the base no more."""
        await self.fill(0, self.size)
        self._record.changed |= self._record.filled
        self._record.overwritten = True
        self._save()

    def release_room(self) -> None:
        self._is_dropped = True
        self._staging.note(self.path, None)

    def unlink(self) -> None:
        with contextlib.suppress(OSError):  # what a read-only disk keeps goes with the mount's folder
            self.path.unlink()

    def _holes(self, offset: int, length: int) -> list[int]:
        end = min(offset + length, block_count(self._record.inherited) * BLOCK_SIZE)
        return [block for block in _blocks(offset, end - offset) if block not in self._record.filled]

    def _footprint(self, size: int) -> int:
        holes = set(range(block_count(self._record.inherited))) - self._reserved
        return size - sum(min(BLOCK_SIZE, self._record.inherited - block * BLOCK_SIZE) for block in holes)

    async def _reserve(self, size: int) -> None:
        async with self._resizing:
            if not self._is_dropped:
                await self._staging.resize(self.path, self._footprint(size))

    async def _change(self, offset: int, length: int) -> None:
        await self.fill(offset, length)
        inherited = {block for block in _blocks(offset, length) if block < block_count(self._record.inherited)}
        overwritten = self._record.overwritten or offset < self._record.inherited
        if not inherited <= self._record.changed or overwritten != self._record.overwritten:
            self._record.changed |= inherited
            self._record.overwritten = overwritten
            self._save()

    async def _fill(self, block: int) -> None:
        while self._holes(block * BLOCK_SIZE, 1):
            if self._is_dropped:
                raise VersionGone(f"{self._record.path} has a newer version")
            self._reserved.add(block)
            await self._reserve(self.size)
            base = self._node.file
            try:
                data = await asyncio.to_thread((await self._filler.part(base, block)).read)
            except VersionGone:
                if self._node.file == base:
                    raise
                continue  # it was renamed meanwhile
            # In one step with the check, as a truncation may have cut the block off by now.
            if self._holes(block * BLOCK_SIZE, 1) and not self._is_dropped:
                write_all(self.file, data[: self._record.inherited - block * BLOCK_SIZE], block * BLOCK_SIZE)
                self._record.filled.add(block)
                self._save()

    def _take(self, part: FilePart, offset: int, write_through: bool) -> None:
        if not is_memory_file(part.file.fd):  # anything else could keep this thread for good
            raise BadInput("written bytes must come in a memory file")
        os.lseek(self.file.fd, offset, os.SEEK_SET)
        done = 0
        while done < part.length:
            if not (sent := os.sendfile(self.file.fd, part.file.fd, done, part.length - done)):
                raise Refusal(errno.EIO)
            done += sent
        if write_through:
            os.posix_fadvise(self.file.fd, offset, part.length, os.POSIX_FADV_DONTNEED)  # drops no dirty page


def _blocks(offset: int, length: int) -> range:
    return range(offset // BLOCK_SIZE, block_count(offset + length)) if length > 0 else range(0)
