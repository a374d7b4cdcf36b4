"""What one mount's readers ask for through `attributes`: preloads, freeing, and the snapshots."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from stoker.api.errors import AccessDenied, BadInput, NotFound, StokerError
from stoker.api.quantities import KIB
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.pacing import paced
from stoker.cache_worker.preloading.requested import RequestedPreload
from stoker.cache_worker.snapshots.leadership import NOW
from stoker.cache_worker.snapshots.live import LiveNames
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.catalog.diff import paired
from stoker.protocol import attributes
from stoker.protocol.channel import Parcel, expect
from stoker.protocol.config import Member
from stoker.protocol.peer_messages import Evictions, Free
from stoker.protocol.status import Answer, Change, DiffPage, Freed, Refreshed, SnapshotEntry, SnapshotList
from stoker.protocol.worker_messages import LIVE

log = logging.getLogger(__name__)

MAX_ERRANDS = 16
LEASE_SECONDS = 3
_DIFF_LEASE_SECONDS = 600
"""Its reader may be paging through the output."""
_QUICK_SECONDS = 0.05
_PAGE_BYTES = 32 * KIB
_PAGE_COMPARISONS = 50_000


@dataclass
class _Errand:
    task: asyncio.Task[Answer]
    progress: Callable[[], Answer]
    polled: float = 0


@dataclass
class _Diff:
    pages: AsyncIterator[DiffPage]
    number: int = -1
    page: DiffPage = field(default_factory=DiffPage)
    polled: float = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Errands:
    def __init__(
        self, dataset: Dataset, names: Snapshot | LiveNames, is_guest: bool, lease: float = LEASE_SECONDS
    ) -> None:
        self._lease = lease
        self._dataset = dataset
        self._is_guest = is_guest
        self._names = names
        self._errands: dict[tuple[str, str], _Errand] = {}
        self._diffs: dict[str, _Diff] = {}

    @property
    def preloading(self) -> bool:
        return any(
            name.startswith(attributes.PRELOAD) and not each.task.done() for (_, name), each in self._errands.items()
        )

    async def answer(self, path: str, name: str) -> Answer | None:
        if name == attributes.SNAPSHOTS:
            return await self._snapshots()
        if name.startswith(attributes.DIFF):
            return await self._diff_page(path, name.removeprefix(attributes.DIFF))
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
        self._diffs = {token: each for token, each in self._diffs.items() if now - each.polled < _DIFF_LEASE_SECONDS}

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

    async def _diff_page(self, path: str, arguments: str) -> Answer:
        try:
            token, page, old, new = arguments.split(".")
            number = int(page)
        except ValueError:
            raise BadInput("that is not a snapshot's id: `stoker snapshots` lists them") from None
        if token not in self._diffs:
            if number:
                raise NotFound("the worker has forgotten the comparison: run the command again")
            if len(self._diffs) == MAX_ERRANDS:
                del self._diffs[next(iter(self._diffs))]
            self._diffs[token] = _Diff(self._diff_pages(path, old, new))
        diff = self._diffs[token]
        diff.polled = time.monotonic()
        async with diff.turn:
            if number > diff.number:
                diff.number = number
                try:
                    diff.page = await anext(diff.pages, DiffPage(done=True))
                except StokerError as error:
                    diff.page = DiffPage(done=True, problem=str(error))
        return diff.page

    async def _diff_pages(self, path: str, *wanted: str) -> AsyncIterator[DiffPage]:
        """Each page comes within moments, with or without changes, as its reader cannot be interrupted."""
        trees = []
        for name in wanted:
            if name in ("", LIVE):
                name = (await self._dataset.leadership.choose()).id
            snapshot = await self._dataset.names(name, "")
            assert isinstance(snapshot, Snapshot)
            while not snapshot.sealed.is_set() and not snapshot.problem:
                await asyncio.sleep(_QUICK_SECONDS)
                yield DiffPage()
            trees.append(await snapshot.complete())
        page, size, compared = DiffPage(), 0, 0
        async for old, new in paced(paired(trees[0], trees[1], path)):
            if (file := new or old) and not (old and new and old.id == new.id):
                sizes = (each.stored.size if each else None for each in (old, new))
                page.changes.append(Change(path=file.stored.key, old_size=next(sizes), new_size=next(sizes)))
                size += len(ascii(file.stored.key)) * 3 // 2 + 80
            compared += 1
            if size > _PAGE_BYTES or compared == _PAGE_COMPARISONS:
                yield page
                page, size, compared = DiffPage(), 0, 0
        page.done = True
        yield page
