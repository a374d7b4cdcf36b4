"""A block's bytes on their way to a file. They may be in another process, so all that can be done is to write them."""

import asyncio
import os
from typing import NamedTuple, Protocol

from stoker.api.quantities import KIB
from stoker.protocol.descriptor import Descriptor

WORTH_A_THREAD = 512 * KIB


class Payload(Protocol):
    async def write(self, file: Descriptor, offset: int) -> None: ...


class Bytes(NamedTuple):
    data: bytes | memoryview

    async def write(self, file: Descriptor, offset: int) -> None:
        if len(self.data) < WORTH_A_THREAD:
            write_all(file, self.data, offset)
        else:
            await asyncio.to_thread(write_all, file, self.data, offset)


class FilePart(NamedTuple):
    file: Descriptor
    offset: int
    length: int

    async def write(self, file: Descriptor, offset: int) -> None:
        await asyncio.to_thread(lambda: write_all(file, self.read(), offset))

    def read(self) -> bytes:
        data = os.pread(self.file.fd, self.length, self.offset)
        if len(data) != self.length:
            raise OSError("a cache file is shorter than it should be")
        return data


def write_all(file: Descriptor, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(file.fd, rest, offset + len(data) - len(rest)) :]


async def in_memory(payload: Payload) -> Descriptor:
    file = Descriptor(os.memfd_create("stoker-block"))
    await payload.write(file, 0)
    return file
