"""A snapshot's file in the cache directory: charged to the budget as it grows, and shown to servers once sealed."""

import asyncio
import contextlib
import logging
import os
import secrets
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Self

from stoker.api.errors import CacheFull, StokerError
from stoker.api.quantities import KIB, format_size
from stoker.cache_worker.tiers.eviction import Standing
from stoker.cache_worker.tiers.payload import FilePart, Payload
from stoker.cache_worker.tiers.shelf import Shelf
from stoker.cache_worker.tiers.tier import Tier
from stoker.catalog.draft import Draft
from stoker.catalog.tree import Summary, Tree
from stoker.protocol.cache_files import BLOCK_SIZE, SNAPSHOTS, block_count, block_length, snapshot_name
from stoker.protocol.descriptor import Descriptor
from stoker.sources.base import Page

log = logging.getLogger(__name__)

_DRAFTS = "drafts"
_JOURNAL_ROOM = 64 * KIB
_ROW_OVERHEAD = 96


class CatalogFile:
    def __init__(self, tier: Tier, shelf: Shelf, path: Path, tree: Tree) -> None:
        self.tree = tree
        self._tier = tier
        self._shelf = shelf
        self._path = path
        self._account()

    @classmethod
    def create(cls, tier: Tier, shelf: Shelf, source: str, generation: str) -> Self:
        snapshot = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        summary = Summary(snapshot=snapshot, source=source, generation=generation, started_ns=time.time_ns())
        path = shelf.home / _DRAFTS / f"{snapshot}.db"
        try:
            path.parent.mkdir(exist_ok=True)
            return cls(tier, shelf, path, Draft.create(path, summary))
        except (OSError, sqlite3.Error) as error:
            raise StokerError(f"cannot write a catalog in {tier.root.parent}: {error}") from None

    @classmethod
    def stored(cls, tier: Tier, shelf: Shelf) -> Iterator[Self]:
        """What an earlier worker left. A file that cannot be trusted is removed."""
        for path in (shelf.home / _DRAFTS).glob("*.copy"):
            path.unlink()
        for path in (*Path(shelf.directory, SNAPSHOTS).glob("*.db"), *(shelf.home / _DRAFTS).glob("*.db")):
            is_draft = path.parent.name == _DRAFTS
            if is_draft and tier.doubtful_since is not None:
                _unlink(path)
                continue
            try:
                yield cls(tier, shelf, path, Draft.resume(path) if is_draft else Tree.open_sealed(path))
            except (sqlite3.Error, StokerError, TypeError, ValueError) as error:
                log.warning("removing the damaged catalog %s: %s", path, error)
                _unlink(path)

    @classmethod
    async def copy(
        cls, tier: Tier, shelf: Shelf, snapshot: str, size: int, read: Callable[[int], Awaitable[Payload]]
    ) -> Self:
        """Another worker's sealed file, block by block."""
        path, sealed = shelf.home / _DRAFTS / f"{snapshot}.copy", Path(shelf.directory, snapshot_name(snapshot))
        async with tier.reserve(size if size <= tier.size // 2 else tier.size + 1, Standing.KEPT) as granted:
            if not granted:
                raise _full(tier)
            try:
                path.parent.mkdir(exist_ok=True)
                file = Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644))
                for block in range(block_count(size)):
                    await (await read(block)).write(file, block * BLOCK_SIZE)
                await asyncio.to_thread(os.fsync, file.fd)
                return cls(tier, shelf, sealed, Tree.open_sealed(path.rename(sealed)))
            except (OSError, sqlite3.Error) as error:
                raise StokerError(f"cannot write a catalog in {tier.root.parent}: {error}") from None
            finally:
                path.unlink(missing_ok=True)

    def block(self, block: int) -> FilePart:
        file = Descriptor(os.open(self._path, os.O_RDONLY))
        return FilePart(file, block * BLOCK_SIZE, block_length(self.size, block))

    @contextlib.asynccontextmanager
    async def growing(self, page: Page, for_reader: bool) -> AsyncIterator[None]:
        """Room for one more page. The scan stops at half the cache, to leave the rest to data and to readers' names."""
        rows = [len(stored.key) + len(stored.version) for stored in page.objects]
        rows += [3 * len(key) for key in (*page.prefixes, *(item.key for item in page.left_out))]
        growth = sum(rows) + _ROW_OVERHEAD * len(rows) + _JOURNAL_ROOM
        if not for_reader and self.size + growth > self._tier.size // 2:
            raise _full(self._tier)
        async with self._tier.reserve(growth, Standing.KEPT) as granted:
            if not granted:
                raise _full(self._tier)
            try:
                yield
            finally:
                self._account()

    async def seal(self) -> None:
        """The tree stays open, and goes on reading the same file under its new name."""
        sealed = Path(self._shelf.directory, snapshot_name(self.tree.summary.snapshot))
        file = Descriptor(os.open(self._path, os.O_RDONLY))
        await asyncio.to_thread(os.fsync, file.fd)
        self._path.rename(sealed)
        self.remove()
        self._path = sealed
        self._account()

    def close(self) -> None:
        self.tree.close()

    def remove(self) -> None:
        _unlink(self._path)
        self._tier.account(self._path, 0)

    def _account(self) -> None:
        self.size = self.tree.file_size
        self._tier.account(self._path, self.size)


def _full(tier: Tier) -> CacheFull:
    return CacheFull(f"the list of files does not fit in a cache of {format_size(tier.size)}: make it larger")


def _unlink(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_name(f"{path.name}-journal").unlink(missing_ok=True)
