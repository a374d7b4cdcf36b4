"""A large object being filled in place, block by block.

Behind the object's bytes the file has one byte per block, set after the block is written, so a restart keeps what was
fetched; and then each block's CRC32C. Its name is never used twice: a reader that was told of a block can never find a
hole there instead.
"""

import asyncio
import os
import secrets
from array import array
from typing import Self

from stoker.cache_worker.tiers.payload import Payload, write_all
from stoker.cache_worker.tiers.verifying import Rest, block_crcs, no_rest
from stoker.protocol import stamps
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length, object_name
from stoker.protocol.descriptor import Descriptor

SUFFIX = "sparse"
_PER_BLOCK = 5


class SparseFile:
    def __init__(self, name: str, size: int, tail: bytes) -> None:
        self.name = name
        self.size = size
        self._turn = asyncio.Lock()
        """The kernel lets one thread write to a file, and the others would spin."""
        marks = self._marks = bytearray(tail[: block_count(size)])
        self._crcs = array("I", tail[block_count(size) :])
        self.missing = sum(block_length(size, block) for block, mark in enumerate(marks) if not mark)

    @classmethod
    def create(cls, directory: str, object_id: bytes, size: int) -> Self:
        name = f"{object_name(object_id)}.{size}.{secrets.token_hex(8)}.{SUFFIX}"
        file = Descriptor(os.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
        os.ftruncate(file.fd, size + _PER_BLOCK * block_count(size))
        return cls(name, size, bytes(_PER_BLOCK * block_count(size)))

    @classmethod
    def reopen(cls, directory: str, name: str) -> Self | None:
        size = int(name.split(".")[1])
        blocks, file = block_count(size), Descriptor(os.open(f"{directory}/{name}", os.O_RDONLY))
        tail = os.pread(file.fd, _PER_BLOCK * blocks + 1, size)
        if len(tail) == blocks:  # from before there were checksums
            crcs = block_crcs(file, size, range(blocks), no_rest, from_disk=False)
            tail += array("I", crcs).tobytes()
            write_all(Descriptor(os.open(f"{directory}/{name}", os.O_WRONLY)), tail, size)
        return cls(name, size, tail) if len(tail) == _PER_BLOCK * blocks and not all(tail[:blocks]) else None

    def is_intact(self, directory: str, rest: Rest) -> bool:
        filled = [block for block, mark in enumerate(self._marks) if mark]
        file = Descriptor(os.open(f"{directory}/{self.name}", os.O_RDONLY))
        return list(block_crcs(file, self.size, filled, rest, from_disk=True)) == [self._crcs[each] for each in filled]

    def has(self, block: int) -> bool:
        return bool(self._marks[block])

    async def write(self, directory: str, block: int, payload: Payload) -> None:
        file = Descriptor(os.open(f"{directory}/{self.name}", os.O_WRONLY))
        async with self._turn:
            crc = await payload.write(file, block * BLOCK_SIZE)
        if not self._marks[block]:  # else the file may be finished, and have no marks any more
            self._crcs[block] = crc
            write_all(file, self._crcs[block : block + 1].tobytes(), self.size + len(self._marks) + 4 * block)
            write_all(file, b"\1", self.size + block)
            self.missing -= block_length(self.size, block)
            self._marks[block] = 1

    def finish(self, directory: str, object_id: bytes) -> None:
        os.truncate(f"{directory}/{self.name}", self.size)
        stamps.stamp(f"{directory}/{self.name}", stamps.checksum(self._crcs))
        os.rename(f"{directory}/{self.name}", f"{directory}/{object_name(object_id)}")
