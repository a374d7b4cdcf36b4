"""Names and attributes: from the sealed snapshot's file once there is one, and until then from the worker."""

import logging
import sqlite3
from pathlib import Path

from stoker.api.errors import StokerError
from stoker.api.objects import Entry
from stoker.catalog.tree import Tree
from stoker.fuse_sidecar.cache_view import CacheView
from stoker.fuse_sidecar.worker_link import WorkerLink
from stoker.protocol import worker_messages as messages
from stoker.protocol.cache_files import snapshot_name
from stoker.protocol.channel import expect
from stoker.protocol.worker_messages import LISTING_PAGE

log = logging.getLogger(__name__)

_KEPT_PAGES = 64


class Metadata:
    def __init__(self, worker: WorkerLink, cache: CacheView) -> None:
        self._worker = worker
        self._cache = cache
        self._pages: dict[tuple[str, int], list[Entry]] = {}
        self.sealed: Tree | None = None

    def open_sealed(self, snapshot: str) -> None:
        for directory in self._cache.directories:
            path = Path(directory, snapshot_name(snapshot))
            try:
                if not self.sealed and path.exists():
                    self.sealed = Tree.open_sealed(path)
            except (OSError, sqlite3.Error, StokerError) as error:
                log.warning("cannot open the catalog, so the worker will be asked instead: %s", error)

    async def lookup(self, path: str) -> Entry | None:
        if self.sealed:
            return self.sealed.lookup(path)
        return expect(await self._worker.call(messages.Lookup(path)), messages.Found).entry

    async def entries(self, path: str, position: int) -> list[Entry]:
        """Some of a directory's entries from `position` on; none at its end.

        A position counts entries in name order, so it means the same to the next server.
        """
        number, within = divmod(position, LISTING_PAGE)
        page = self._pages.pop((path, number), None)
        if page is None:
            before = self._pages.get((path, number - 1))
            after, skip = (before[-1].name, 0) if before else ("", number * LISTING_PAGE)
            if self.sealed:
                page = self.sealed.list_dir(path, after, skip, LISTING_PAGE)
            else:
                page = expect(await self._worker.call(messages.ListDir(path, after, skip)), messages.Listing).entries
        self._pages[path, number] = page
        if len(self._pages) > _KEPT_PAGES:
            del self._pages[next(iter(self._pages))]
        return page[within:]
