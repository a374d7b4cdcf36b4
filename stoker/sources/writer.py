"""Changes one source in the terms of the dataset's tree: keys and versions are those that its listings give."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from stoker.api.errors import StokerError, VersionGone
from stoker.api.objects import Details, StoredObject
from stoker.sources.writing import MAX_COPY, Head, Part, StoreWriter, Upload

T = TypeVar("T")

_COPIES_AT_ONCE = 8


@dataclass(frozen=True)
class Writer:
    store: StoreWriter
    retrying: Callable[[str, Callable[[], Awaitable[Any]]], Awaitable[Any]]
    base: str
    """Where the source is in the store."""
    prefix: str = ""
    """Where it is in the tree."""
    tag: str = ""
    """Starts each version."""

    def fits(self, path: str) -> bool:
        return len(self._key(path).encode()) <= self.store.max_key_bytes

    async def head(self, path: str) -> Head | None:
        found = await self._ask(partial(self.store.head, self._key(path)), "stat") if self.fits(path) else None
        return found and Head(self._outward(path, found.stored), found.details)

    async def put(self, path: str, data: bytes, details: Details) -> StoredObject:
        return self._outward(path, await self._ask(partial(self.store.put, self._key(path), data, details)))

    async def copy(self, source: StoredObject, path: str, details: Details) -> StoredObject:
        """Inside the store, and of exactly that version."""
        if source.size <= MAX_COPY or not self.store.copies_parts:
            copy = partial(self.store.copy, self._inward(source), self._key(path), details)
            return self._outward(path, await self._ask(copy))
        upload, slots = await self.begin(path, details), asyncio.Semaphore(_COPIES_AT_ONCE)

        async def copy_part(part: Part) -> str:
            async with slots:
                return await self.copy_part(upload, part, source)

        offsets = enumerate(range(0, source.size, MAX_COPY), 1)
        parts = [Part(number, offset, min(MAX_COPY, source.size - offset)) for number, offset in offsets]
        tasks = [asyncio.ensure_future(copy_part(part)) for part in parts]
        try:
            return await self.complete(upload, dict(zip(parts, await asyncio.gather(*tasks), strict=True)), details)
        except BaseException:
            for task in tasks:
                task.cancel()
            with contextlib.suppress(StokerError):
                await self.abort(upload)
            raise

    async def append(self, base: StoredObject, tail: bytes, details: Details) -> StoredObject | None:
        stored = await self._ask(partial(self.store.append, self._inward(base), tail, details))
        return stored and self._outward(base.key, stored)

    async def delete(self, path: str) -> None:
        await self._ask(partial(self.store.delete, self._key(path)))

    async def begin(self, path: str, details: Details) -> Upload:
        return Upload(path, await self._ask(partial(self.store.begin, self._key(path), details)))

    async def put_part(self, upload: Upload, part: Part, data: bytes) -> str:
        return await self._ask(partial(self.store.put_part, self._inside(upload), part, data))

    async def copy_part(self, upload: Upload, part: Part, source: StoredObject) -> str:
        return await self._ask(partial(self.store.copy_part, self._inside(upload), part, self._inward(source)))

    async def complete(self, upload: Upload, tags: Mapping[Part, str], details: Details) -> StoredObject:
        stored = await self._ask(partial(self.store.complete, self._inside(upload), tags, details))
        return self._outward(upload.key, stored)

    async def abort(self, upload: Upload) -> None:
        await self._ask(partial(self.store.abort, self._inside(upload)))

    async def _ask(self, attempt: Callable[[], Awaitable[T]], kind: str = "write") -> T:
        return cast(T, await self.retrying(kind, attempt))

    def _key(self, path: str) -> str:
        return self.base + path.removeprefix(self.prefix)

    def _inside(self, upload: Upload) -> Upload:
        return Upload(self._key(upload.key), upload.id)

    def _inward(self, stored: StoredObject) -> StoredObject:
        if not stored.version.startswith(self.tag):
            raise VersionGone(f"{stored.key!r} is of a source that the dataset no longer has")
        return StoredObject(self._key(stored.key), stored.size, stored.version.removeprefix(self.tag), stored.mtime_ns)

    def _outward(self, path: str, stored: StoredObject) -> StoredObject:
        return StoredObject(path, stored.size, self.tag + stored.version, stored.mtime_ns)
