"""A Dataset's keys in S3's order, from any key on.

A directory sorts as its name and a slash, so `a.txt` comes before the directory `a`, though the catalog has it after.
An empty directory is listed as a marker.
"""

import contextlib
import heapq
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from stoker.api.objects import DIRECTORY, Entry, File, StoredObject
from stoker.cache_worker.s3.call import marker, opaque_etag
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.cache_worker.writing.nodes import file_of
from stoker.catalog.names import is_path, split
from stoker.protocol.worker_messages import LISTING_PAGE
from stoker.sources.base import Source

LAST = "\U0010fffd"
"""Sorts after any character that a key is likely to have, and stores accept it."""


class Item(NamedTuple):
    key: str
    size: int = DIRECTORY
    mtime_ns: int = 0
    etag: str = ""


Children = Callable[[str, str], AsyncIterator[Item]]
"""Of a folder, in order. Those that sort before the name given, and do not contain it, may be left out."""


async def walk(children: Children, prefix: str, after: str, recursive: bool) -> AsyncIterator[Item]:
    lowest, top = max(prefix, after), split(prefix)[0]

    async def below(folder: str) -> AsyncIterator[Item]:
        start = lowest[len(folder) :].partition("/")[0] if lowest.startswith(folder) else ""
        async for item in children(folder, start):
            if not item.key.startswith(prefix):
                if item.key > prefix:
                    return
            elif item.size != DIRECTORY or not recursive:
                if item.key > after:
                    yield item
            elif item.key > after or after.startswith(item.key):
                async for inner in below(item.key):
                    yield inner

    if lowest.startswith(prefix) and (not top or is_path(top[:-1])):
        async for item in below(top):
            yield item


class SnapshotKeys:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def walk(self, prefix: str, after: str, recursive: bool) -> AsyncIterator[Item]:
        return walk(self._children, prefix, after, recursive)

    async def _children(self, folder: str, start: str) -> AsyncIterator[Item]:
        held: list[Item] = []
        is_empty = not start
        async for entry in self._entries(folder, start):
            while held and held[0].key < folder + entry.name:
                yield heapq.heappop(held)
            if entry.is_dir:
                heapq.heappush(held, Item(f"{folder}{entry.name}/"))
            else:
                yield Item(folder + entry.name, entry.size, entry.mtime_ns, opaque_etag(entry.id))
            is_empty = False
        for item in sorted(held):
            yield item
        if is_empty and folder and (own := await self._snapshot.lookup(folder[:-1])) and own.is_dir:
            yield Item(folder, 0, 0, opaque_etag(marker(folder).id))

    async def _entries(self, folder: str, start: str) -> AsyncIterator[Entry]:
        for name in [start[:end] for end in range(1, len(start) + 1) if start[end : end + 1] < "/"]:
            if is_path(folder + name) and (entry := await self._snapshot.lookup(folder + name)):
                yield entry
        while True:
            page = await self._snapshot.list_dir(folder[:-1], start, 0)
            for entry in page:
                yield entry
            if len(page) < LISTING_PAGE:
                return
            start = page[-1].name


class StoreKeys:
    """Of a Live Dataset."""

    def __init__(self, source: Source, etag: Callable[[File], str]) -> None:
        self._source, self._etag = source, etag

    def walk(self, prefix: str, after: str, recursive: bool) -> AsyncIterator[Item]:
        if recursive and self._source.ordered:
            return self._flat(prefix, after)
        return walk(self._children, prefix, after, recursive)

    async def _flat(self, prefix: str, after: str) -> AsyncIterator[Item]:
        before = prefix[:-1] + (chr(ord(prefix[-1]) - 1) + LAST if "!" <= prefix[-1:] < "\ud800" else "")
        async with contextlib.aclosing(self._source.list_after(max(after, before))) as pages:
            async for page in pages:
                for stored in page.objects:
                    if stored.key.startswith(prefix):
                        if is_path(stored.key.removesuffix("/")):
                            yield self._item(stored)
                    elif stored.key > prefix:
                        return

    async def _children(self, folder: str, start: str) -> AsyncIterator[Item]:
        items: list[Item] = []
        is_empty = True
        async with contextlib.aclosing(self._source.list_dir(folder)) as pages:
            async for page in pages:
                found = [*map(self._item, page.objects), *map(Item, page.prefixes)]
                items += [item for item in found if is_path(item.key.removesuffix("/"))]
                is_empty &= not found
                if self._source.ordered:
                    for item in sorted(items):
                        yield item
                    items = []
        for item in sorted(items):
            yield item
        if is_empty and folder and not self._source.ordered and await self._source.is_dir(folder):
            yield self._item(marker(folder).stored)

    def _item(self, stored: StoredObject) -> Item:
        return Item(stored.key, stored.size, stored.mtime_ns, self._etag(file_of(stored)))
