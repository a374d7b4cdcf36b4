"""A large object being filled in place, block by block.

Behind the object's bytes the file has one byte per block, set after the block is written, so a restart keeps what was
fetched. Its name is never used twice: a reader that was told of a block can never find a hole there instead.
"""

import os
import secrets
from typing import Self

from stoker.cache_worker.tiers.payload import Payload, write_all
from stoker.protocol.cache_files import BLOCK_SIZE, block_count, block_length, object_name
from stoker.protocol.descriptor import Descriptor

SUFFIX = "sparse"


class SparseFile:
    def __init__(self, name: str, size: int, marks: bytes) -> None:
        self.name = name
        self.size = size
        self._marks = bytearray(marks)
        self.missing = sum(block_length(size, block) for block, mark in enumerate(marks) if not mark)

    @classmethod
    def create(cls, directory: str, object_id: bytes, size: int) -> Self:
        name = f"{object_name(object_id)}.{size}.{secrets.token_hex(8)}.{SUFFIX}"
        file = Descriptor(os.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))
        os.ftruncate(file.fd, size + block_count(size))
        return cls(name, size, bytes(block_count(size)))

    @classmethod
    def reopen(cls, directory: str, name: str) -> Self | None:
        size = int(name.split(".")[1])
        with open(f"{directory}/{name}", "rb") as file:
            file.seek(size)
            marks = file.read()
        return cls(name, size, marks) if len(marks) == block_count(size) and not all(marks) else None

    def has(self, block: int) -> bool:
        return bool(self._marks[block])

    async def write(self, directory: str, block: int, payload: Payload) -> None:
        file = Descriptor(os.open(f"{directory}/{self.name}", os.O_WRONLY))
        await payload.write(file, block * BLOCK_SIZE)
        if not self._marks[block]:  # else the file may be finished, and have no marks any more
            write_all(file, b"\1", self.size + block)
            self.missing -= block_length(self.size, block)
            self._marks[block] = 1

    def finish(self, directory: str, object_id: bytes) -> None:
        os.truncate(f"{directory}/{self.name}", self.size)
        os.rename(f"{directory}/{self.name}", f"{directory}/{object_name(object_id)}")
