"""What one mount's readers ask for through `attributes`: preloads, freeing, and the snapshots."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from stoker.api.errors import AccessDenied, StokerError
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.diffs import Diffs
from stoker.cache_worker.preloading.requested import RequestedPreload
from stoker.cache_worker.snapshots.leadership import NOW
from stoker.cache_worker.snapshots.live import LiveNames
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.protocol import attributes
from stoker.protocol.channel import Parcel, expect
from stoker.protocol.config import Member
from stoker.protocol.peer_messages import Evictions, Free
from stoker.protocol.status import Answer, Freed, Refreshed, SnapshotEntry, SnapshotList

log = logging.getLogger(__name__)

MAX_ERRANDS = 16
LEASE_SECONDS = 3
_QUICK_SECONDS = 0.05


@dataclass
class _Errand:
    task: asyncio.Task[Answer]
    progress: Callable[[], Answer]
    polled: float = 0


class Errands:
    def __init__(
        self, dataset: Dataset, names: Snapshot | LiveNames, is_guest: bool, lease: float = LEASE_SECONDS
    ) -> None:
        self._lease = lease
        self._dataset = dataset
        self._is_guest = is_guest
        self._names = names
        self._errands: dict[tuple[str, str], _Errand] = {}
        self._diffs = Diffs(dataset, MAX_ERRANDS)

    @property
    def preloading(self) -> bool:
        return any(
            name.startswith(attributes.PRELOAD) and not each.task.done() for (_, name), each in self._errands.items()
        )

    async def answer(self, path: str, name: str) -> Answer | None:
        if name == attributes.SNAPSHOTS:
            return await self._snapshots()
        if name.startswith(attributes.DIFF):
            return await self._diffs.page(path, name.removeprefix(attributes.DIFF))
        if name.startswith(attributes.PRELOAD):
            preload = RequestedPreload(self._dataset.filler)
            return await self._poll(path, name, lambda: self._preload(preload, path), preload.progress)
        if self._is_guest and name.startswith((attributes.FREE, attributes.REFRESH)):
            raise AccessDenied("this Dataset is shared read-only: only its own namespace can free or refresh it")
        if name.startswith(attributes.FREE):
            return await self._poll(path, name, lambda: self._free(path), Freed)
        if name.startswith(attributes.REFRESH):
            return await self._poll(path, name, self._refresh, Refreshed)
        return None

    def tidy(self) -> None:
        now = time.monotonic()
        for key in [key for key, each in self._errands.items() if now - each.polled > self._lease]:
            self._errands.pop(key).task.cancel()
        self._diffs.tidy()

    def close(self) -> None:
        for errand in self._errands.values():
            errand.task.cancel()

    async def _poll(
        self, path: str, name: str, work: Callable[[], Coroutine[Any, Any, Answer]], progress: Callable[[], Answer]
    ) -> Answer:
        async def run() -> Answer:
            try:
                answer = await work()
            except StokerError as error:
                answer = Answer(problem=str(error))
            except Exception:
                log.exception("%s failed", name)
                answer = Answer(problem="it ended unexpectedly; see the worker's log")
            answer.done = True
            return answer

        if (path, name) not in self._errands:
            if sum(not each.task.done() for each in self._errands.values()) >= MAX_ERRANDS:
                raise StokerError(f"this mount already has {MAX_ERRANDS} commands running")
            self._errands[path, name] = _Errand(asyncio.ensure_future(run()), progress, time.monotonic())
            await asyncio.wait([self._errands[path, name].task], timeout=_QUICK_SECONDS)
        errand = self._errands[path, name]
        errand.polled = time.monotonic()
        return errand.task.result() if errand.task.done() else errand.progress()

    async def _preload(self, preload: RequestedPreload, path: str) -> Answer:
        if isinstance(self._names, Snapshot):
            return await preload.run(self._names, path)
        listed_after = time.time() - 2 * self._names.valid_seconds
        snapshot = await self._dataset.leadership.choose(
            listed_after_ns=0 if self._is_guest else int(listed_after * 1e9)
        )
        return await preload.run(snapshot, path)

    async def _free(self, path: str) -> Answer:
        roster, failures = self._dataset.filler.share.roster, []

        async def free_on(member: Member) -> int:
            try:
                frame = await roster.call(member, Free(self._dataset.config.uid, path), None)
                return expect(Parcel(frame.message), Evictions).bytes
            except StokerError as error:
                failures.append(str(error))
                return 0

        freed = await asyncio.gather(self._dataset.free(path), *map(free_on, roster.others))
        problem = f"not freed on {len(failures)} of {len(freed)} nodes: {failures[0]}" if failures else None
        return Freed(freed_bytes=sum(freed), problem=problem)

    async def _refresh(self) -> Answer:
        before = await self._dataset.leadership.choose()
        after = await self._dataset.leadership.choose(listed_after_ns=NOW)
        self._dataset.live.doubt_everything()
        return Refreshed(snapshot=after.id, changed=after.id != before.id)

    async def _snapshots(self) -> Answer:
        series = self._dataset.series
        newest, pinned = await self._dataset.leadership.choose(), series.pinned
        entries = [
            SnapshotEntry(
                id=info.id,
                started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(info.started_ns // 10**9)),
                sealed=info.sealed,
                files=info.files,
                total_bytes=info.total_bytes,
                newest=info.id == newest.id,
                mounted=info.id == self._names.id,
                pinned=info.id in pinned,
            )
            for info in sorted(series.infos, key=lambda info: info.started_ns)
        ]
        return SnapshotList(done=True, snapshots=entries)
