"""A dataset's sources as one tree, each below its own path.

Every version is tagged with its source, so a version says all that is needed to tell two objects' bytes apart.
"""

import asyncio
import base64
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from stoker.api.errors import VersionGone
from stoker.api.objects import LeftOut, StoredObject
from stoker.api.source_config import SourceConfig, source_prefixes
from stoker.sources.base import Page, Source
from stoker.sources.registry import open_source
from stoker.sources.writer import Writer


class _Part(NamedTuple):
    prefix: str
    source: Source
    tag: str

    def outward(self, stored: StoredObject) -> StoredObject:
        return StoredObject(self.prefix + stored.key, stored.size, self.tag + stored.version, stored.mtime_ns)

    async def pages(self, inner: AsyncGenerator[Page]) -> AsyncGenerator[Page]:
        async with contextlib.aclosing(inner):
            async for page in inner:
                yield Page(
                    [self.outward(stored) for stored in page.objects],
                    [self.prefix + prefix for prefix in page.prefixes],
                    [LeftOut(self.prefix + item.key, item.reason) for item in page.left_out],
                )


class MergedSource(Source):
    def __init__(self, configs: Sequence[SourceConfig], requests: Counter[str] | None = None) -> None:
        sources = zip(source_prefixes(config.path for config in configs), map(open_source, configs), strict=True)
        self._parts = sorted(_Part(prefix, source, _tag(source.identity)) for prefix, source in sources)
        self.requests = Counter() if requests is None else requests
        for part in self._parts:
            part.source.requests = self.requests
        self.identity = _tag(repr([(part.prefix, part.tag) for part in self._parts]))
        self.ordered = all(part.source.ordered for part in self._parts)

    async def check(self) -> None:
        for outcome in await asyncio.gather(*(part.source.check() for part in self._parts), return_exceptions=True):
            if outcome:
                raise outcome

    def list_dir(self, prefix: str) -> AsyncGenerator[Page]:
        if part := self._part_of(prefix):
            return part.pages(part.source.list_dir(prefix.removeprefix(part.prefix)))
        return self._list_above(prefix)

    async def list_after(self, key: str) -> AsyncGenerator[Page]:
        for part in self._parts:
            if key < part.prefix:
                yield Page([StoredObject(part.prefix, 0, "", 0)])  # so that an empty source still has its folder
            elif not key.startswith(part.prefix):
                continue
            after = key.removeprefix(part.prefix) if key.startswith(part.prefix) else ""
            async with contextlib.aclosing(part.pages(part.source.list_after(after))) as pages:
                async for page in pages:
                    yield page

    async def stat(self, key: str) -> StoredObject | None:
        part = self._part_of(key)
        found = await part.source.stat(key.removeprefix(part.prefix)) if part else None
        return part.outward(found) if part and found else None

    async def is_dir(self, prefix: str) -> bool:
        if part := self._part_of(prefix):
            return await part.source.is_dir(prefix.removeprefix(part.prefix))
        return any(part.prefix.startswith(prefix) for part in self._parts)

    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes | bytearray:
        part = self._part_of(stored.key)
        if not part or not stored.version.startswith(part.tag):
            raise VersionGone(f"{stored.key!r} was listed in a source that the dataset no longer has")
        key, version = stored.key.removeprefix(part.prefix), stored.version.removeprefix(part.tag)
        return await part.source.read(StoredObject(key, stored.size, version, stored.mtime_ns), offset, length)

    def writer(self, key: str) -> Writer | None:
        part = self._part_of(key)
        writer = part.source.writer(key.removeprefix(part.prefix)) if part else None
        return replace(writer, prefix=part.prefix, tag=part.tag) if part and writer else None

    async def close(self) -> None:
        await asyncio.gather(*(part.source.close() for part in self._parts))

    def _part_of(self, key: str) -> _Part | None:
        return next((part for part in self._parts if key.startswith(part.prefix)), None)

    async def _list_above(self, prefix: str) -> AsyncGenerator[Page]:
        below = (part.prefix for part in self._parts if part.prefix.startswith(prefix))
        yield Page(prefixes=sorted({path[: path.index("/", len(prefix)) + 1] for path in below}))


def own_version(stored: StoredObject) -> str:
    """As its store gives it."""
    return stored.version[len(_tag("")) :]


@lru_cache(maxsize=1)
def _tag(identity: str) -> str:
    return base64.urlsafe_b64encode(blake2b(identity.encode(errors="replace"), digest_size=9).digest()).decode()
