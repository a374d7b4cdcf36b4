"""A snapshot's file in the cache directory: charged to the budget as it grows, and shown to servers once sealed.

When the disk takes no more it goes on in memory, and a sealed one that the disk lacks is put there as soon as can be.
"""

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
from stoker.cache_worker.tiers import verifying
from stoker.cache_worker.tiers.eviction import Standing
from stoker.cache_worker.tiers.payload import FilePart, Payload, write_all
from stoker.cache_worker.tiers.shelf import Shelf
from stoker.cache_worker.tiers.tier import Tier
from stoker.catalog.draft import Draft
from stoker.catalog.tree import Summary, Tree
from stoker.protocol import stamps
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
        self._sealed = None if isinstance(tree, Draft) else Descriptor(os.open(path, os.O_RDONLY))
        self._account()

    @property
    def checksum(self) -> int | None:
        """None until it is sealed, and once it is damaged."""
        return stamps.stamp_of(os.fstat(self._sealed.fd)) if self._sealed else None

    @property
    def is_intact(self) -> bool:
        return not self._sealed or self.checksum is not None

    @property
    def is_misplaced(self) -> bool:
        return bool(self._sealed) and not os.path.exists(self._path)

    @classmethod
    def create(cls, tier: Tier, shelf: Shelf, source: str, generation: str) -> Self:
        snapshot = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
        summary = Summary(snapshot=snapshot, source=source, generation=generation, started_ns=time.time_ns())
        path = shelf.home / _DRAFTS / f"{snapshot}.db"
        try:
            path.parent.mkdir(exist_ok=True)
            return cls(tier, shelf, path, Draft.create(path, summary))
        except (OSError, sqlite3.Error) as error:
            _leave_the_disk(path, error)
            return cls(tier, shelf, path, Draft.create(None, summary))

    @classmethod
    def stored(cls, tier: Tier, shelf: Shelf) -> Iterator[Self]:
        """What an earlier worker left. A file that cannot be trusted is removed."""
        for path in (shelf.home / _DRAFTS).glob("*.copy"):
            _unlink(path)
        for path in (*Path(shelf.directory, SNAPSHOTS).glob("*.db"), *(shelf.home / _DRAFTS).glob("*.db")):
            is_draft = path.parent.name == _DRAFTS
            if is_draft and tier.past.rebooted:
                _unlink(path)
                continue
            try:
                if not is_draft and stamps.stamp_of(path.stat()) is None:
                    raise StokerError("it has been changed")
                yield cls(tier, shelf, path, Draft.resume(path) if is_draft else Tree.open_sealed(path))
            except (OSError, sqlite3.Error, StokerError, TypeError, ValueError) as error:
                log.warning("removing the damaged catalog %s: %s", path, error)
                _unlink(path)

    @classmethod
    async def copy(
        cls,
        tier: Tier,
        shelf: Shelf,
        snapshot: str,
        size: int,
        checksum: int | None,
        read: Callable[[int], Awaitable[Payload]],
    ) -> Self:
        """Another worker's sealed file, block by block."""
        path, sealed = shelf.home / _DRAFTS / f"{snapshot}.copy", Path(shelf.directory, snapshot_name(snapshot))
        async with tier.reserve(size if size <= tier.size // 2 else tier.size + 1, Standing.KEPT) as granted:
            if not granted:
                raise _full(tier)
            try:
                path.parent.mkdir(exist_ok=True)
                file = Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644))
                crcs = [await (await read(block)).write(file, block * BLOCK_SIZE) for block in range(block_count(size))]
                if checksum not in (None, stamps.PENDING, stamps.checksum(crcs)):
                    raise StokerError(f"the copy of snapshot {snapshot} does not match its checksum")
                stamps.stamp(file.fd, stamps.checksum(crcs))
                await asyncio.to_thread(os.fsync, file.fd)
                return cls(tier, shelf, sealed, Tree.open_sealed(path.rename(sealed)))
            except (OSError, sqlite3.Error) as error:
                raise StokerError(f"cannot write a catalog in {tier.root.parent}: {error}") from None
            finally:
                _unlink(path)

    def block(self, block: int) -> FilePart:
        assert self._sealed
        return FilePart(self._sealed, block * BLOCK_SIZE, block_length(self.size, block))

    def change(self, work: Callable[[Draft], object]) -> None:
        """`work` is one transaction."""
        assert isinstance(self.tree, Draft)
        try:
            work(self.tree)
        except sqlite3.OperationalError as error:
            self.tree.move_to_memory()
            _leave_the_disk(self._path, error)
            work(self.tree)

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
        try:
            file = await asyncio.to_thread(_stamped, Descriptor(os.open(self._path, os.O_RDONLY)))
            self._path.rename(sealed)
        except OSError:
            assert isinstance(self.tree, Draft)
            write_all(file := Descriptor(os.memfd_create("stoker-catalog")), self.tree.serialize(), 0)
            await asyncio.to_thread(_stamped, file)
        self.remove()
        self._path, self._sealed = sealed, file
        self._account()

    async def put_back(self) -> None:
        """Raises StokerError while the disk will not have it."""

        async def read(block: int) -> Payload:
            return self.block(block)

        self._tier.account(self._path, 0)
        try:
            copy = await self.copy(self._tier, self._shelf, self._path.stem, self.size, self.checksum, read)
        finally:
            self._tier.account(self._path, self.size)
        self.tree, self._sealed = copy.tree, copy._sealed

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
    for each in (path, path.with_name(f"{path.name}-journal")):
        with contextlib.suppress(OSError):
            each.unlink()


def _leave_the_disk(path: Path, cause: Exception) -> None:
    log.warning("cannot write the catalog %s, so it is kept in memory: %s", path, cause)
    _unlink(path)


def _stamped(file: Descriptor) -> Descriptor:
    size = os.fstat(file.fd).st_size
    crcs = verifying.block_crcs(file, size, range(block_count(size)), verifying.no_rest, from_disk=False)
    stamps.stamp(file.fd, stamps.checksum(crcs))
    os.fsync(file.fd)
    return file
