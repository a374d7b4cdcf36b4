"""One Dataset on this worker: its source, its snapshots, its cache and its jobs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from typing import Protocol

from stoker.api.errors import NotFound, StokerError, Unavailable
from stoker.api.objects import File
from stoker.cache_worker import reporting
from stoker.cache_worker.activity import Books
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.filling.lanes import Lanes
from stoker.cache_worker.filling.ranges import Ranges
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.filling.streams import Streams
from stoker.cache_worker.pacing import paced
from stoker.cache_worker.peers.roster import Roster
from stoker.cache_worker.peers.share import Share
from stoker.cache_worker.preloading.first_read import FirstReadPreload
from stoker.cache_worker.preloading.job import Job
from stoker.cache_worker.snapshots.leadership import NOW, Leadership
from stoker.cache_worker.snapshots.live import LiveNames
from stoker.cache_worker.snapshots.series import Series
from stoker.cache_worker.snapshots.snapshot import LOST_SECONDS, Home, Snapshot
from stoker.cache_worker.tiers.cache import Cache
from stoker.cache_worker.tiers.eviction import Standing
from stoker.cache_worker.tiers.tier import Tier
from stoker.cache_worker.upkeep import Upkeep
from stoker.cache_worker.writing.desks import Desks
from stoker.cache_worker.writing.keeping import Keeping
from stoker.cache_worker.writing.sending import Buffers
from stoker.cache_worker.writing.setting import Setting
from stoker.cache_worker.writing.staging import Staging
from stoker.protocol.cache_files import BLOCK_SIZE
from stoker.protocol.config import LIVE_REFRESH, DatasetConfig
from stoker.protocol.process import spawn
from stoker.protocol.status import DatasetStatus, Problem
from stoker.protocol.worker_messages import LIVE

log = logging.getLogger(__name__)

_NEWS_SECONDS = {True: 1, False: 5}
"""By whether the dataset is in use."""


class Mount(Protocol):
    names: Snapshot | LiveNames
    job: str
    asked_for: str
    reader: str
    writes_as: str

    @property
    def preloading(self) -> bool: ...

    @property
    def pinned_bytes(self) -> int: ...

    def evicted(self, object_id: bytes) -> None: ...

    def dismiss(self) -> None: ...


class Dataset:
    def __init__(
        self, config: DatasetConfig, tiers: Sequence[Tier], roster: Roster, lanes: Lanes, buffers: Buffers
    ) -> None:
        self.config = config
        self.mounts: set[Mount] = set()
        self.cache = Cache(config.uid, tiers)
        self.link = SourceLink()
        self._books: dict[str, Books] = {}
        self.link.configure(config.sources)
        self._woken = asyncio.Event()
        self._jobs: dict[str, Job] = {}
        self._owners: list[tuple[str, float]] = []
        self._missed: dict[str, int] = {}
        """When the snapshot of a mount from before was first found to be missing."""
        self._refreshing: asyncio.Task[None] | None = None
        self.filler = Filler(config.uid, self.cache, Share(roster), self.link, lanes)
        self.streams = Streams(self.filler)
        self.live = LiveNames(self.link)
        staging, keeping = Staging(config.uid, self.cache), Keeping(self.filler)
        self.writing = Setting(self.link, self.filler, self.live, staging, keeping, buffers)
        self.desks = Desks(self.writing)
        self._first_read = FirstReadPreload(self.filler, lambda: self.leadership.room)
        self.series = Series(Home(config.uid, self.cache, self.link, roster, self._woken.set), config, self._dropped)
        self.leadership = Leadership(self.series)
        self._upkeep = Upkeep(self.filler, self.series)
        for shelf in self.cache.shelves:
            shelf.on_evict = self._evicted
        self.configure(config)
        self._tasks = [spawn(self._follow()), spawn(self._upkeep.run())]

    def configure(self, config: DatasetConfig) -> None:
        """Also when only the members have changed."""
        old, self.config, self.series.config = self.config, config, config
        share, space = self.filler.share, self.cache.space
        self.link.configure(config.sources)
        share.configure(config)
        self.desks.configure(config)
        space.policy.priority, space.policy.lru = config.cache.priority, config.cache.eviction == "LRU"
        space.quota = math.ceil(config.cache.quota * share.fraction)
        self.filler.ranges = (self.filler.ranges or Ranges()) if config.cache.fetch == "Ranges" else None
        self.live.valid_seconds = (config.refresh or LIVE_REFRESH) / 2
        if config.preload == "Never":
            self._first_read.stop()
        for mount in list(self.mounts):
            if not self.is_named(mount.asked_for):
                mount.dismiss()
            elif (mount.names is self.live and old.refresh != config.refresh) or old.cache.fetch != config.cache.fetch:
                mount.dismiss()  # it comes back at once, and is told of the new setting
        self.series.settle()
        owners = [(member.name, member.weight) for member in share.roster.placement.owners]
        self._configure_jobs(again=owners != self._owners or old.cache.replicas != config.cache.replicas)
        self._owners = owners
        self._woken.set()

    def is_named(self, name: str) -> bool:
        return name == self.config.name or name in self.config.aliases

    def books(self, name: str) -> Books:
        if name not in self._books:
            self._books[name] = Books(self.filler)
        return self._books[name]

    async def names(self, wanted: str, job: str, resumes: bool = False) -> Snapshot | LiveNames:
        """What a mount is to show: the snapshot with this id, or else what the Dataset gives new mounts."""
        if wanted == LIVE or (not wanted and (self.config.consistency == "Live" or self.config.writable)):
            if self.config.writable:
                self.live.doubt_everything()  # so that a mount is never older than itself
            if not self.series.current:
                await self.leadership.choose()  # fails if the source does
            return self.live
        if wanted and wanted not in self.series.snapshots and wanted not in self.series.lost:
            self.series.usage.snapshots[wanted] = time.time()  # so that it is taken even if it is not recent
            await self.leadership.tell_everyone()
            if wanted not in self.series.snapshots:
                self.series.usage.snapshots.pop(wanted, None)
                if not resumes:
                    raise NotFound(f"{self.config.name} has no snapshot {wanted[:80]!r}: `stoker snapshots` lists them")
                self._count_as_lost(wanted)
        snapshot = self.series.snapshots.get(wanted) or await self.leadership.choose(job)
        # One that was lost is never replaced by an older one unchecked.
        if snapshot.id < wanted and snapshot.info.sealed:
            snapshot = await self.leadership.choose(listed_after_ns=self._missed.setdefault(wanted, time.time_ns()))
        self.series.use(snapshot, job)
        snapshot.start()
        self._woken.set()
        return snapshot

    def note_miss(self, snapshot: Snapshot | None, file: File, length: int) -> None:
        # A short last block, with a table's footer, is soon read whole; that shows no wish for the rest.
        is_footer = self.filler.ranges and length < BLOCK_SIZE < file.stored.size
        if snapshot and self.config.preload == "OnFirstRead" and not is_footer:
            self._first_read.note_miss(snapshot, file.id, length)

    def note_use(self) -> None:
        self.series.use()
        self.cache.space.policy.in_use = True

    async def free(self, path: str) -> int:
        """Evict what this node has at or below `path`, and return its size."""
        await self.cache.loaded()
        self._first_read.stop()
        freed = 0
        if path:
            for snapshot in list(self.series.snapshots.values()):
                async for file in paced(snapshot.tree.walk(path) if snapshot.is_here else ()):
                    freed += sum(copy.evict() for copy in self.cache.files_of(file))
            return freed + sum(copy.evict() for file in self.live.below(path) for copy in self.cache.files_of(file))
        async for copy in paced(self.cache.everything()):
            freed += copy.evict()
        return freed

    def tidy(self) -> None:
        """Called every second."""
        for mount in self.mounts:
            self.series.use(None if isinstance(mount.names, LiveNames) else mount.names, mount.job)
        for job in self._jobs.values():
            if not job.task.done():
                self.series.use(job.snapshot, job.key)
        policy = self.cache.space.policy
        policy.in_use, policy.last_used = self.series.in_use, self.series.usage.last_used
        if not policy.in_use:
            self._first_read.stop()
            for shelf in self.cache.shelves:
                shelf.move_all(Standing.KEPT, Standing.IDLE)
        self.cache.space.enforce_quota()
        for snapshot in list(self.series.snapshots.values()):
            snapshot.tidy()
        self.live.tidy()
        self._books = {name: self.books(name) for name in (self.config.name, *self.config.aliases)}
        for name, books in self._books.items():
            books.tidy({mount.reader for mount in self.mounts if mount.reader and mount.asked_for == name})
        self.desks.tidy({mount.writes_as for mount in self.mounts})

    def status(self, snapshot: Snapshot | None) -> DatasetStatus:
        config, filler = self.config, self.filler
        status = DatasetStatus(name=config.name, uid=config.uid, generation=config.generation or "")
        reporting.of_cache(status, filler)
        status.store_requests = {**self.link.requests, "read": filler.fetches}
        self.desks.report(status)
        status.jobs = [job.status() for job in self._jobs.values()]
        status.preloading = self._first_read.active or any(mount.preloading for mount in self.mounts)
        status.preloading |= not all(job.done for job in status.jobs)
        status.pinned_bytes = sum(mount.pinned_bytes for mount in self.mounts)
        status.live, status.lost_snapshots = config.consistency == "Live", list(self.series.lost)
        status.refresh_problem = self.leadership.refresh_problem
        of_scan = snapshot.problem if snapshot else self.leadership.scan_problem
        if problem := self.link.problem or filler.problem or of_scan:
            status.problem = Problem(reason=problem.reason, message=str(problem))
        if snapshot:
            reporting.of_snapshot(status, snapshot, self._upkeep.census(snapshot))
        return status

    def report(self) -> DatasetStatus:
        """For the operator, which unlike a mount may know who else reads."""
        status = self.status(self.series.current)
        for name, reader in sorted({(mount.asked_for, mount.reader) for mount in self.mounts if mount.reader}):
            status.readers.setdefault(name, []).append(reader)
        status.activity = {name: self.books(name).activity for name in (self.config.name, *self.config.aliases)}
        return status

    async def close(self) -> None:
        tasks = [*self._tasks, *(job.task for job in self._jobs.values()), *filter(None, [self._refreshing])]
        for task in tasks:
            task.cancel()
        self._first_read.stop()
        for part in (self.desks, self.streams, self.filler, self.leadership, self.live):
            part.close()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.series.close()
        await self.link.close()

    def _count_as_lost(self, snapshot: str) -> None:
        roster, since = self.filler.share.roster, self._missed.setdefault(snapshot, time.time_ns())
        if not all(map(roster.answers, roster.others)) and time.time() - since / 1e9 < LOST_SECONDS:
            raise Unavailable(f"snapshot {snapshot} is on no worker that answers")
        if snapshot not in self.series.lost:
            log.warning("snapshot %s is lost with this worker's cache; its mounts move to the newest", snapshot)
            self.series.lost.append(snapshot)

    def _configure_jobs(self, again: bool) -> None:
        wanted = {job.uid: job for job in self.config.jobs if job.active and self.filler.share.roster.me.weight}
        for uid, job in list(self._jobs.items()):
            if again or wanted.get(uid) != job.config:
                self._jobs.pop(uid).task.cancel()
        for uid in wanted.keys() - self._jobs.keys():
            self._jobs[uid] = Job(wanted[uid], self.filler, self.leadership)
            self.note_use()

    async def _follow(self) -> None:
        while True:
            self._woken.clear()
            self.series.settle()
            with contextlib.suppress(StokerError):  # the status shows it
                await self.leadership.choose()
                await self._expire()
            if self.leadership.refresh_due and (not self._refreshing or self._refreshing.done()):
                self._refreshing = spawn(self._refresh())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_NEWS_SECONDS[self.series.in_use or not self.series.current]):
                    await self._woken.wait()

    async def _refresh(self) -> None:
        with contextlib.suppress(StokerError):
            await self.leadership.choose(listed_after_ns=NOW)

    async def _expire(self) -> None:
        """Only right after hearing from the leader, as the last use may have been on another node."""
        ttl = self.config.cache.ttl
        if ttl and not self.mounts and time.time() - self.series.usage.last_used > ttl:
            await self.free("")

    def _dropped(self, snapshot: Snapshot) -> None:
        self._first_read.let_go(snapshot)
        for mount in list(self.mounts):
            if mount.names is snapshot:
                mount.dismiss()
        if any(job.snapshot is snapshot and not job.task.done() for job in self._jobs.values()):
            self._configure_jobs(again=True)

    def _evicted(self, object_id: bytes) -> None:
        for mount in self.mounts:
            mount.evicted(object_id)
