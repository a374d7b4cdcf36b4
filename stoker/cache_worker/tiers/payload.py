"""A block's bytes on their way to a file. They may be in another process, so all that can be done is to write them."""

import asyncio
import os
from typing import NamedTuple, Protocol

from crc32c import crc32c

from stoker.api.quantities import KIB, MIB
from stoker.protocol import stamps
from stoker.protocol.descriptor import Descriptor

WORTH_A_THREAD = 512 * KIB
_PIECE = MIB
"""Of one write. The page cache takes a block faster in these than all at once."""


class Payload(Protocol):
    async def write(self, file: Descriptor, offset: int) -> int:
        """Returns the bytes' CRC32C."""


class Bytes(NamedTuple):
    data: bytes | bytearray | memoryview

    async def write(self, file: Descriptor, offset: int) -> int:
        if len(self.data) < WORTH_A_THREAD:
            return _write_and_sum(file, self.data, offset)
        return await asyncio.to_thread(_write_and_sum, file, self.data, offset)


class FilePart(NamedTuple):
    file: Descriptor
    offset: int
    length: int

    async def write(self, file: Descriptor, offset: int) -> int:
        def copy() -> int:
            return self.checked(_write_and_sum(file, self.read(), offset))

        return await asyncio.to_thread(copy)

    def checked(self, crc: int) -> int:
        """Raises if this is all of a cache file, and `crc` is not what it had when it was filled."""
        stat = os.fstat(self.file.fd)
        if stat.st_size == self.length and stamps.stamp_of(stat) not in (None, stamps.PENDING, stamps.checksum([crc])):
            stamps.condemn(self.file.fd)
            raise OSError("a cache file does not match its checksum")
        return crc

    def read_at_once(self) -> bytearray | None:
        """If it is small and in the page cache."""
        if self.length >= WORTH_A_THREAD:
            return None
        body = bytearray(self.length)
        try:
            return body if os.preadv(self.file.fd, [body], self.offset, os.RWF_NOWAIT) == self.length else None
        except OSError:
            return None

    def read(self) -> bytes:
        data = os.pread(self.file.fd, self.length, self.offset)
        if len(data) != self.length:
            raise OSError("a cache file is shorter than it should be")
        return data


def write_all(file: Descriptor, data: bytes | bytearray | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(file.fd, rest[:_PIECE], offset + len(data) - len(rest)) :]


def _write_and_sum(file: Descriptor, data: bytes | bytearray | memoryview, offset: int) -> int:
    write_all(file, data, offset)
    return crc32c(data)


def _create(path: str) -> Descriptor:
    return Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644))


async def write_stamped(path: str, payload: Payload) -> None:
    file = _create(path)
    stamps.stamp(file.fd, stamps.checksum([await payload.write(file, 0)]))


def write_files(contents: dict[str, Bytes]) -> None:
    """Like `write_stamped`, for a thread that takes many small files at once."""
    for path, payload in contents.items():
        file = _create(path)
        stamps.stamp(file.fd, stamps.checksum([_write_and_sum(file, payload.data, 0)]))


async def in_memory(payload: Payload) -> Descriptor:
    file = Descriptor(os.memfd_create("stoker-block"))
    await payload.write(file, 0)
    return file
