"""One Dataset on this worker: its source, its snapshots and its cache."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Protocol

from stoker.api.errors import NotFound, StokerError
from stoker.cache_worker.cache import Cache
from stoker.cache_worker.catalog_file import CatalogFile
from stoker.cache_worker.eviction import Standing
from stoker.cache_worker.filler import Filler
from stoker.cache_worker.first_read import FirstReadPreload
from stoker.cache_worker.gate import Gate
from stoker.cache_worker.preload import paced
from stoker.cache_worker.snapshot import Snapshot
from stoker.cache_worker.source_link import SourceLink, pauses
from stoker.cache_worker.tier import Tier
from stoker.catalog.draft import Added
from stoker.catalog.tree import File
from stoker.protocol.config import DatasetConfig
from stoker.protocol.process import spawn
from stoker.protocol.status import DatasetStatus, Problem

log = logging.getLogger(__name__)

UNUSED_SECONDS = 60
"""How long a dataset or a snapshot still counts as in use without a mount. It covers any restart."""
_LEFT_OUT_SHOWN = 20


class Mount(Protocol):
    snapshot: Snapshot

    @property
    def preloading(self) -> bool: ...

    def evicted(self, object_id: bytes) -> None: ...

    def dismiss(self) -> None: ...


class Dataset:
    def __init__(self, config: DatasetConfig, tiers: Sequence[Tier], gate: Gate) -> None:
        self.config = config
        self.cache = Cache(config.uid, tiers)
        self.filler = Filler(self.cache, gate, self._is_current)
        self.first_read = FirstReadPreload(self.filler)
        self.mounts: set[Mount] = set()
        self.current: Snapshot | None = None
        self._link = SourceLink()
        self._snapshots: dict[str, Snapshot] = {}
        self._scans: dict[str, asyncio.Task[None]] = {}
        self._last_used: dict[str, float] = {}
        self._in_use = False
        self._decided = asyncio.Event()
        for shelf in self.cache.shelves:
            shelf.on_evict = self._evicted
        for file in CatalogFile.stored(tiers[-1], self.cache.shelves[-1]):
            self._adopt(file)
        self._starting = spawn(self._start())

    def reconfigure(self, config: DatasetConfig) -> None:
        old, self.config = self.config, config
        if config.preload == "Never":
            self.first_read.stop()
        if (old.sources, old.generation) != (config.sources, config.generation):
            self._starting.cancel()
            self._decided.clear()
            self._starting = spawn(self._start())

    async def snapshot(self, wanted: str) -> Snapshot:
        """The one with this id, or else the newest."""
        if not wanted:
            await self._decided.wait()
            if not self.current:
                raise self._link.problem or StokerError("the dataset has no snapshot")
            wanted = self.current.id
        if wanted not in self._snapshots:
            raise NotFound(f"{self.config.name} has no snapshot {wanted} on this node")
        self._last_used[wanted] = time.monotonic()
        self._scan(self._snapshots[wanted])
        return self._snapshots[wanted]

    def note_miss(self, snapshot: Snapshot, file: File, length: int) -> None:
        if self.config.preload == "OnFirstRead":
            self.first_read.note_miss(snapshot, file.id, length)

    def tidy(self) -> None:
        """Called every second: lets go of what nobody has used for a while."""
        now = time.monotonic()
        for mount in self.mounts:
            self._last_used[mount.snapshot.id], self._in_use = now, True
        unused = [each for each in self._snapshots.values() if now - self._last_used[each.id] > UNUSED_SECONDS]
        if self._in_use and len(unused) == len(self._snapshots):
            self._in_use = False
            self.first_read.stop()
            self.cache.demote(Standing.IDLE)
        for snapshot in unused if self.current else ():
            if snapshot is not self.current:
                self._drop(snapshot)

    def status(self, snapshot: Snapshot | None) -> DatasetStatus:
        status = DatasetStatus(name=self.config.name, uid=self.config.uid, generation=self.config.generation)
        status.fetches, status.fetched_bytes = self.filler.fetches, self.filler.fetched_bytes
        status.preloading = self.first_read.active or any(mount.preloading for mount in self.mounts)
        if problem := self._link.problem or self.filler.problem or (snapshot and snapshot.problem):
            status.problem = Problem(reason=problem.reason, message=str(problem))
        if snapshot:
            summary = snapshot.tree.summary
            status.snapshot, status.sealed = snapshot.id, snapshot.sealed.is_set()
            status.files, status.total_bytes = summary.files, summary.total_bytes
            status.cached_files, status.cached_bytes = self.cache.usage()
            status.cached_files += summary.empty_files
            status.left_out_count = summary.left_out
            status.left_out = snapshot.tree.left_out(_LEFT_OUT_SHOWN) if summary.left_out else []
        return status

    async def close(self) -> None:
        for task in (self._starting, *self._scans.values()):
            task.cancel()
        self.first_read.stop()
        self.filler.close()
        await asyncio.gather(self._starting, *self._scans.values(), return_exceptions=True)
        for snapshot in self._snapshots.values():
            snapshot.close()
        await self._link.close()

    async def _start(self) -> None:
        try:
            self._link.replace(self.config.sources[0])
        except StokerError as error:
            self.current = None
            self._give_up(error)
            return
        wanted = (self._link.identity, self.config.generation)
        stored = [s for s in self._snapshots.values() if (s.tree.summary.source, s.tree.summary.generation) == wanted]
        # A snapshot from before a restart is served at once, whether or not the store answers.
        self._make_current(max(stored, key=lambda each: each.tree.summary.started_ns, default=None))
        for pause in pauses():
            try:
                await self._link.check()
                if not self.current:
                    file = CatalogFile.create(self.cache.tiers[-1], self.cache.shelves[-1], *wanted)
                    self._make_current(self._adopt(file))
                return
            except StokerError as error:
                self._give_up(error)
                await asyncio.sleep(pause)

    def _give_up(self, error: StokerError) -> None:
        log.info("%s: %s", self.config.name, error)
        self._link.problem = error
        self._decided.set()

    def _make_current(self, snapshot: Snapshot | None) -> None:
        if snapshot is not self.current:
            self.current = snapshot
            self.first_read.stop()
            self.cache.demote(Standing.OBSOLETE)
        if snapshot:
            self._scan(snapshot)
            self._decided.set()

    def _adopt(self, file: CatalogFile) -> Snapshot:
        snapshot = Snapshot(file, self._link, self._added)
        self._snapshots[snapshot.id], self._last_used[snapshot.id] = snapshot, time.monotonic()
        return snapshot

    def _scan(self, snapshot: Snapshot) -> None:
        async def scan_and_confirm() -> None:
            await asyncio.gather(snapshot.scan(), self._confirm(snapshot))

        if snapshot.id not in self._scans:
            self._scans[snapshot.id] = spawn(scan_and_confirm())

    async def _confirm(self, snapshot: Snapshot) -> None:
        """Find out which of the files that were already cached belong to this snapshot. `_added` covers the rest."""
        await self.cache.loaded()
        async for file in paced(snapshot.tree.walk()):
            if snapshot is not self.current or not self.cache.has_unconfirmed:
                return
            self.cache.confirm(file.id, file.stored.size)

    def _added(self, snapshot: Snapshot, files: list[Added]) -> None:
        if snapshot is self.current and self.cache.has_unconfirmed:
            for file in files:
                self.cache.confirm(*file)

    def _drop(self, snapshot: Snapshot) -> None:
        if scan := self._scans.pop(snapshot.id, None):
            scan.cancel()
        del self._snapshots[snapshot.id], self._last_used[snapshot.id]
        snapshot.close()
        snapshot.catalog.remove()

    def _is_current(self, snapshot: Snapshot, file: File) -> bool:
        if snapshot is self.current:
            return True
        newest = self.current and self.current.tree.file(file.stored.key)
        return bool(newest and newest.id == file.id)

    def _evicted(self, object_id: bytes) -> None:
        for mount in self.mounts:
            mount.evicted(object_id)
