"""Bytes on their way to the store wait on the cache disk, in the room that drafts have.

So nothing unverified is sent on, a failed try can be repeated, and a slow client holds no memory.
"""

import asyncio
import contextlib
import errno
import mmap
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple, cast

from stoker.api.errors import Refusal, StokerError
from stoker.api.quantities import format_size
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.s3.documents import S3Error
from stoker.cache_worker.tiers.payload import write_all
from stoker.cache_worker.writing.staging import FULL
from stoker.protocol.descriptor import Descriptor


class Spooled(NamedTuple):
    path: Path
    data: bytes


@contextlib.asynccontextmanager
async def spooled(dataset: Dataset, size: int, pieces: AsyncIterator[bytes]) -> AsyncIterator[Spooled]:
    staging, path = dataset.writing.staging, dataset.cache.tiers[-1].incoming / secrets.token_hex(8)
    if size > staging.size:
        room = format_size(staging.size)
        raise S3Error(400, "EntityTooLarge", f"this node can take {room} at a time: send it in smaller parts")
    await dataset.cache.loaded()
    await staging.resize(path, size)
    try:
        try:
            staging.mend(path.parent)
            file, offset = Descriptor(os.open(path, os.O_RDWR | os.O_CREAT, 0o644)), 0
            async for piece in pieces:
                await asyncio.to_thread(write_all, file, piece, offset)
                offset += len(piece)
            view = memoryview(mmap.mmap(file.fd, size, prot=mmap.PROT_READ) if size else b"")
        except ConnectionError:
            raise
        except OSError as error:
            failure = StokerError(f"cannot stage the request's body: {error.strerror}")
            raise Refusal(errno.ENOSPC) if error.errno in FULL else failure from None
        yield Spooled(path, cast(bytes, view))  # writers only measure, digest and slice it
    finally:
        with contextlib.suppress(OSError):
            path.unlink()
        staging.note(path, None)
