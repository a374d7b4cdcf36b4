"""A snapshot whose file is on this node: answers about names at any time, while the scan fills in the rest."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from stoker.api.errors import StokerError, VersionGone
from stoker.api.objects import Entry, File, LeftOut
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.pacing import pauses
from stoker.cache_worker.single_flight import SingleFlight
from stoker.cache_worker.snapshots.catalog_file import CatalogFile
from stoker.cache_worker.snapshots.key_ranges import KeyRange
from stoker.cache_worker.snapshots.scan import T, by_directory, by_key_range
from stoker.catalog.draft import Draft
from stoker.catalog.names import is_path, objection, prefix_of, split
from stoker.catalog.tree import Tree
from stoker.protocol.worker_messages import LISTING_PAGE
from stoker.sources.base import Page, Source

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.02


class Lister:
    def __init__(self, file: CatalogFile, link: SourceLink) -> None:
        self.catalog = file
        self.sealed = not isinstance(file.tree, Draft)
        self.problem: StokerError | None = None
        """Why the scan is not getting on."""
        self._draft = file.tree if isinstance(file.tree, Draft) else None
        self._link = link
        self._unscanned = [KeyRange()]
        self._read_through: dict[str, str] = {}
        """For each directory that is being listed by itself, the last key so far."""
        self._asking: SingleFlight[None] = SingleFlight()

    @property
    def tree(self) -> Tree:
        return self.catalog.tree

    async def source(self) -> Source:
        source = await self._link.get()
        if source.identity != self.tree.summary.source:
            raise VersionGone("the dataset has other sources now than when this snapshot was begun")
        return source

    async def lookup(self, path: str) -> Entry | None:
        if not is_path(path):
            return None
        await self._reach(split(path)[0])
        await self._look_up(path)
        return self.tree.lookup(path)

    async def file(self, path: str) -> File | None:
        if self._draft:
            await self.lookup(path)
        return self.tree.file(path)

    async def list_dir(self, path: str, after: str, skip: int) -> list[Entry]:
        """A page comes as soon as it can no longer change, however much of the directory is still unknown."""
        prefix, listing = prefix_of(path), None
        await self._reach(prefix)
        try:
            while self._is_unlisted(prefix):
                last = self.tree.list_dir(path, after, skip + LISTING_PAGE - 1, 1)
                if last and await self._close_through(prefix, last[0].name):
                    break
                listing = listing or asyncio.ensure_future(self._list(prefix))
                if (await asyncio.wait([listing], timeout=_LOOK_SECONDS))[0]:
                    listing.result()
        finally:
            if listing and not listing.cancel() and not listing.cancelled():
                listing.exception()  # seen
        return self.tree.list_dir(path, after, skip, LISTING_PAGE)

    async def scan(self) -> None:
        """Returns once the snapshot is sealed. Failures show in `problem`, and are tried again."""
        if not self._draft:
            return
        source = await self._persist(self.source)
        if source.ordered:
            await by_key_range(self._unscanned, self.source, self._add_scanned, self._persist)
        else:
            await by_directory(self._subdirectories, self._persist)
        self._draft = None
        await self._persist(self.catalog.seal)
        self.sealed = True
        if not self.tree.summary.files and not any(config.writable for config in self._link.configs):
            log.warning("the source holds no files")

    def close(self) -> None:
        self.stop()
        self.catalog.close()

    def stop(self) -> None:
        self._asking.cancel()

    async def _persist(self, step: Callable[[], Awaitable[T]]) -> T:
        for pause in pauses():
            try:
                return await step()
            except StokerError as error:
                self.problem = error
            except Exception as error:
                log.exception("the scan failed")
                self.problem = StokerError(f"the scan failed: {error}")
            log.warning("the scan is held up: %s", self.problem)
            await asyncio.sleep(pause)
            self.problem = None
        raise AssertionError

    def _is_scanned(self, start: str) -> bool:
        """Whether the scan has seen every key that begins with `start`."""
        return not any(span.touches(start) for span in self._unscanned)

    def _is_unlisted(self, prefix: str) -> bool:
        return bool(self._draft and self._draft.has_directory(prefix) and not self._draft.is_listed(prefix))

    def _scanned_through(self, prefix: str) -> str:
        """The scan has seen every key that begins with `prefix` and is not above this one."""
        return min((span.after for span in self._unscanned if span.touches(prefix)), default="")

    async def _close_through(self, prefix: str, name: str) -> bool:
        """Make the directory final up to this name, if all the keys that bear on that are known."""
        known = max(self._scanned_through(prefix), self._read_through.get(prefix, ""))
        if known < prefix + name:
            return False
        # The keys below a directory `a` come after `a-1` and `a.txt`, and its name before theirs.
        for stem in (name[:end] for end in range(1, len(name) + 1) if name[end : end + 1] < "/"):
            if known < f"{prefix}{stem}0":
                await self.lookup(prefix + stem)
        if self._draft:
            self.catalog.change(lambda draft: draft.mark_listed_through(prefix, name))
        return True

    def _scan_is_among_the_files_of(self, prefix: str) -> bool:
        key = self._scanned_through(prefix)
        return key > prefix and key.startswith(prefix) and "/" not in key[len(prefix) :] and not self.problem

    async def _add(self, page: Page, for_reader: bool) -> None:
        async with self.catalog.growing(page, for_reader):
            if self._draft:
                self.catalog.change(lambda draft: draft.add(page.objects, page.prefixes, page.left_out))

    async def _add_scanned(self, page: Page) -> None:
        await self._add(page, for_reader=False)

    async def _reach(self, prefix: str) -> None:
        """The kernel looks a directory up before it asks about its entries, but may have done so in a lost snapshot."""
        end = 0
        while self._draft and not self._draft.has_directory(prefix) and self._draft.has_directory(prefix[:end]):
            end = prefix.index("/", end) + 1
            await self._look_up(prefix[: end - 1])

    async def _look_up(self, path: str) -> None:
        if self._draft and self._draft.has_directory(split(path)[0]) and not self._draft.is_settled(path):
            await self._asking.do(path, lambda: self._settle(path))

    async def _settle(self, path: str) -> None:
        """Find out about one name, without listing a parent that may be huge."""
        page = Page()
        if not self._is_scanned(f"{path}/") or any(path in span for span in self._unscanned):
            source = await self.source()
            stored, is_dir = await asyncio.gather(source.stat(path), source.is_dir(f"{path}/"))
            page = Page([stored] if stored else [], [f"{path}/"] if is_dir else [])
        await self._add(page, for_reader=True)
        if self._draft:
            self.catalog.change(lambda draft: draft.settle(path))

    async def _list(self, prefix: str, for_reader: bool = True) -> None:
        if self._is_unlisted(prefix):
            await self._asking.do((prefix,), lambda: self._read_directory(prefix, for_reader))

    async def _read_directory(self, prefix: str, for_reader: bool) -> None:
        if not self._is_scanned(prefix):
            source = await self.source()
            try:
                await self._read_pages(source, prefix, for_reader)
            finally:
                self._read_through.pop(prefix, None)
        if self._draft:
            self.catalog.change(lambda draft: draft.mark_listed(prefix))

    async def _read_pages(self, source: Source, prefix: str, for_reader: bool) -> None:
        async with contextlib.aclosing(source.list_dir(prefix)) as pages:
            async for page in pages:
                if not source.ordered:  # else the scan reports each key below them
                    page.left_out += _unusable(page.prefixes)
                await self._add(page, for_reader)
                if source.ordered and (keys := [*page.prefixes[-1:], *(each.key for each in page.objects[-1:])]):
                    self._read_through[prefix] = max(keys)
                while self._scan_is_among_the_files_of(prefix) and len(page.objects) > LISTING_PAGE:
                    await asyncio.sleep(_LOOK_SECONDS)  # it has more cursors
                if self._is_scanned(prefix):
                    break

    async def _subdirectories(self, prefix: str) -> list[str]:
        await self._list(prefix, for_reader=False)
        return self._draft.subdirectories(prefix) if self._draft else []


def _unusable(prefixes: list[str]) -> list[LeftOut]:
    return [LeftOut(prefix, reason) for prefix in prefixes if (reason := objection(*split(prefix[:-1])))]
