"""The names of a Live dataset: asked of the store, and believed for half its `refresh`. The kernel has the rest."""

import asyncio
import bisect
import contextlib
import math
import time
from collections import Counter, OrderedDict
from typing import NamedTuple

from stoker.api.objects import DIRECTORY, Entry, File, StoredObject
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.single_flight import SingleFlight
from stoker.catalog.names import directory_id, is_path, object_id, objection, prefix_of, split
from stoker.protocol.worker_messages import LISTING_PAGE, LIVE

_LOOKUPS_BEFORE_LISTING = 16
_NAMES_PER_LOOKUP = 250
"""A directory is listed once that is cheaper than the look-ups it has had: those take two requests each."""
_MAX_FILES = 100_000
_PAGING_SECONDS = 60
_LONG_AGO = -math.inf
"""Not 0: the clock starts with the machine, which may have been up for less than `refresh`."""


class _Listing(NamedTuple):
    asked: float
    names: list[str]
    objects: dict[str, StoredObject | None]
    """None for a directory."""


class LiveNames:
    id = LIVE

    def __init__(self, link: SourceLink) -> None:
        self.valid_seconds = 0.0
        self._link = link
        self._doubted = _LONG_AGO
        self._started_ns = time.time_ns()
        self._listings: dict[str, _Listing] = {}
        self._last_read: dict[str, float] = {}
        self._answers: dict[str, tuple[float, Entry | None]] = {}
        self._lookups: Counter[str] = Counter()
        self._files: OrderedDict[bytes, File] = OrderedDict()
        self._asking: SingleFlight[None] = SingleFlight()

    async def lookup(self, path: str) -> Entry | None:
        if not is_path(path):
            return None
        (prefix, name), since = split(path), self._oldest_valid()
        while True:
            listing, answer = self._listings.get(prefix), self._answers.get(path)
            if answer and answer[0] >= max(since, listing.asked if listing else since):
                return answer[1]
            if listing and listing.asked >= since:
                return self._entry(prefix, name, listing.objects[name]) if name in listing.objects else None
            self._lookups[prefix] += 1
            names = len(listing.names) if listing else 0
            if self._lookups[prefix] > _LOOKUPS_BEFORE_LISTING + names // _NAMES_PER_LOOKUP:
                await self._list(prefix)
            else:
                await self._asking.do(path, lambda: self._find(path))

    async def list_dir(self, path: str, after: str, skip: int) -> list[Entry]:
        """Only a first page has to be fresh, or a long listing would never end."""
        prefix = prefix_of(path)
        since = _LONG_AGO if after or skip else self._oldest_valid()
        while prefix not in self._listings or self._listings[prefix].asked < since:
            await self._list(prefix)
        listing, self._last_read[prefix] = self._listings[prefix], time.monotonic()
        start = bisect.bisect_right(listing.names, after) + skip
        return [
            self._entry(prefix, name, listing.objects[name]) for name in listing.names[start : start + LISTING_PAGE]
        ]

    async def file(self, path: str, opened: bytes = b"") -> File | None:
        """An open file stays with its version, which a versioned store goes on serving."""
        if (known := self._files.get(opened)) and known.stored.key == path:
            return self.remember(known)
        if opened:
            self._answers.pop(path, None)
        entry = await self.lookup(path)
        return self._files.get(entry.id) if entry else None

    def below(self, path: str) -> list[File]:
        """Of the files that readers have been shown lately."""
        return [file for file in self._files.values() if f"{file.stored.key}/".startswith(f"{path}/")]

    def doubt(self, path: str) -> None:
        """The store has said that what is known of this file is out of date."""
        self._answers.pop(path, None)
        if listing := self._listings.get(split(path)[0]):
            self._listings[split(path)[0]] = listing._replace(asked=_LONG_AGO)

    def doubt_everything(self) -> None:
        """Also the answers that are on their way."""
        self._doubted = time.monotonic()

    def tidy(self) -> None:
        now = time.monotonic()
        self._answers = {
            path: each for path, each in self._answers.items() if now - each[0] < self.valid_seconds + _PAGING_SECONDS
        }
        for prefix in [p for p, read in self._last_read.items() if now - read > self.valid_seconds + _PAGING_SECONDS]:
            del self._listings[prefix], self._last_read[prefix]
        self._lookups.clear()

    def close(self) -> None:
        self._asking.cancel()

    def _oldest_valid(self) -> float:
        return max(time.monotonic() - self.valid_seconds, self._doubted)

    async def _find(self, path: str) -> None:
        asked, source = time.monotonic(), await self._link.get()
        stored, is_dir = await asyncio.gather(source.stat(path), source.is_dir(f"{path}/"))
        self._answers[path] = asked, self._entry(*split(path), None if is_dir else stored) if stored or is_dir else None

    async def _list(self, prefix: str) -> None:
        async def read() -> None:
            asked, source = time.monotonic(), await self._link.get()
            objects: dict[str, StoredObject | None] = {}
            async with contextlib.aclosing(source.list_dir(prefix)) as pages:
                async for page in pages:
                    for stored in page.objects:
                        objects.setdefault(stored.key[len(prefix) :], stored)
                    objects.update((below[len(prefix) : -1], None) for below in page.prefixes)
            objects = {name: stored for name, stored in objects.items() if not objection(prefix, name)}
            self._listings[prefix] = _Listing(asked, sorted(objects), objects)
            self._last_read[prefix] = time.monotonic()
            del self._lookups[prefix]

        await self._asking.do((prefix,), read)

    def _entry(self, prefix: str, name: str, stored: StoredObject | None) -> Entry:
        if stored is None:
            return Entry(name, DIRECTORY, self._started_ns, directory_id(prefix + name))
        return Entry(name, stored.size, stored.mtime_ns, self.remember(File(object_id(stored), stored)).id)

    def remember(self, file: File) -> File:
        self._files[file.id] = file
        self._files.move_to_end(file.id)
        if len(self._files) > _MAX_FILES:
            self._files.popitem(last=False)
        return file
