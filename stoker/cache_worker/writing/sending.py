"""One multipart upload of a draft, under one name and with one set of details.

A part goes as soon as a write reaches its end. One that is written to afterwards goes again at the close, and not
before, so random writes cost each part at most twice.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from stoker.api.errors import StokerError
from stoker.api.objects import StoredObject
from stoker.cache_worker.writing import parts
from stoker.cache_worker.writing.draft import Draft
from stoker.cache_worker.writing.nodes import Node
from stoker.sources.writer import Writer
from stoker.sources.writing import Part, Upload

_PARTS_IN_MEMORY = 10
"""Of the first size; enough for one of the largest."""


class Buffers:
    """The memory for bytes on their way to the stores, for the whole worker."""

    def __init__(self) -> None:
        self._free = _PARTS_IN_MEMORY * parts.FIRST_PART
        self._queue = asyncio.Lock()
        self._returned = asyncio.Event()

    @contextlib.asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        async with self._queue:
            while self._free < size:
                self._returned.clear()
                await self._returned.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._returned.set()


class Sending:
    def __init__(
        self, node: Node, draft: Draft, writer: Writer, buffers: Buffers, begun: Callable[[Upload], None]
    ) -> None:
        self.path, self.details = node.record.path, node.details
        self._node, self._draft, self._writer, self._buffers = node, draft, writer, buffers
        self._tasks: dict[Part, asyncio.Task[str]] = {}
        self._spoilt: set[Part] = set()
        self._slots = asyncio.Semaphore(_PARTS_IN_MEMORY - 2)  # so that other files' turn comes soon

        async def begin() -> Upload:
            begun(upload := await writer.begin(self.path, self.details))
            return upload

        self._upload = asyncio.ensure_future(begin())

    @property
    def is_current(self) -> bool:
        return (self.path, self.details) == (self._node.record.path, self._node.details)

    def written(self, offset: int, length: int) -> None:
        for part in parts.parts_over(offset, length):
            if part in self._tasks:
                self._spoilt.add(part)
            elif offset + length >= part.offset + part.length:
                self._start(part, copied=False)

    async def send_the_rest(self) -> dict[Part, str]:
        """The draft must not change from here on."""
        # A request that is cancelled may still arrive, after its replacement. So each is waited for.
        await asyncio.gather(*(self._tasks[part] for part in self._spoilt), return_exceptions=True)
        copies = self._writer.store.copies_parts
        planned = parts.plan(self._draft.size, lambda *span: copies and self._draft.is_unchanged(*span))
        for part, copied in planned.items():
            task = self._tasks.get(part)
            if not task or part in self._spoilt or (task.done() and task.exception()):
                self._start(part, copied)
        self._spoilt.clear()
        return dict(zip(planned, await asyncio.gather(*(self._tasks[part] for part in planned)), strict=True))

    async def complete(self, tags: dict[Part, str]) -> StoredObject:
        return await self._writer.complete(await self._upload, tags, self.details)

    def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def abort(self) -> None:
        self.stop()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        with contextlib.suppress(StokerError):
            await self._writer.abort(await self._upload)

    def _start(self, part: Part, copied: bool) -> None:
        task = self._tasks[part] = asyncio.ensure_future(self._send(part, copied))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())

    async def _send(self, part: Part, copied: bool) -> str:
        upload = await asyncio.shield(self._upload)
        async with self._slots:
            if copied:
                return await self._writer.copy_part(upload, part, self._node.file.stored)
            async with self._buffers.taken(part.length):
                return await self._writer.put_part(upload, part, await self._draft.read(part.offset, part.length))
