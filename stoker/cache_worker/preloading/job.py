"""This worker's part of a PreloadJob. It saves nothing: started again, it goes on from what it finds cached."""

import asyncio
import time
from collections.abc import Iterator

from stoker.api.errors import CacheFull, StokerError
from stoker.api.objects import File
from stoker.cache_worker.filling.filler import Filler
from stoker.cache_worker.pacing import paced, pauses
from stoker.cache_worker.preloading.destinations import OwnShare
from stoker.cache_worker.preloading.preload import Preload, Tally
from stoker.cache_worker.snapshots.leadership import Leadership
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.catalog.globs import Selection
from stoker.catalog.tree import Tree
from stoker.protocol.config import JobConfig
from stoker.protocol.process import spawn
from stoker.protocol.status import JobStatus


class Job:
    def __init__(self, config: JobConfig, filler: Filler, leadership: Leadership) -> None:
        share, everywhere = filler.share, config.placement == "EveryNode"
        owners = share.roster.placement.owners
        self.config = config
        self.key = f"preload/{config.uid}/{config.run}"
        """Pins one snapshot for all workers, like a training job's."""
        self.snapshot: Snapshot | None = None
        self._filler = filler
        self._leadership = leadership
        self._destination = OwnShare(filler, everywhere)
        self._copies = len(owners) if everywhere else share.copies
        self._fraction = share.fraction
        self._status = JobStatus(uid=config.uid, run=config.run, owners=[member.name for member in owners])
        self._preload: Preload | None = None
        self._checked: Tally | None = None
        self._due = 0.0
        self.task = spawn(self._run())

    def status(self) -> JobStatus:
        status, preload = self._status, self._preload
        if preload:
            cached = self._checked or preload.cached
            status.cached_bytes = cached.bytes
            status.cached_files = cached.files / self._copies + cached.empty_files * self._fraction
            status.missing_files, status.missing = cached.missing_files, cached.missing
            status.failures, status.first_failure = preload.failures, preload.first_failure
            status.no_room = isinstance(preload.stopped_by, CacheFull)
        return status

    async def _run(self) -> None:
        tree, status = await self._listing(), self._status
        selection = Selection(self.config.include, self.config.exclude)

        def selected() -> Iterator[File | None]:
            return (file if file.stored.key in selection else None for file in tree.walk())

        files, total, share = 0, 0, Tally()
        async for file in paced(selected()):
            if file:
                files, total = files + 1, total + file.stored.size
                share.count(file, () if self.config.metadata_only else self._destination.blocks(file))
        status.counted, status.files, status.total_bytes, status.share_bytes = True, files, total, share.bytes
        if not self.config.metadata_only:
            await self._filler.cache.loaded()
            self._preload = Preload(self._destination, selected, self._filler.processes, self._filler.bulk)
            await self._preload.load(self._keep_pace if self.config.bandwidth else None)
            self._checked = await self._preload.check()
        status.done = True

    async def _listing(self) -> Tree:
        for pause in pauses():
            try:
                self.snapshot = await self._leadership.choose(self.key, self.config.listed_after_ns)
                self._status.snapshot, self._status.problem = self.snapshot.id, ""
                return await self.snapshot.complete()
            except StokerError as error:
                self._status.problem = str(error)
                await asyncio.sleep(pause)
        raise AssertionError

    async def _keep_pace(self, length: int) -> None:
        """Every worker takes as long over its share as the limit allows for the whole."""
        rate = self.config.bandwidth * self._status.share_bytes / self._status.total_bytes
        now = time.monotonic()
        self._due = max(self._due, now - 0.1) + length / rate
        if self._due > now:
            await asyncio.sleep(self._due - now)
