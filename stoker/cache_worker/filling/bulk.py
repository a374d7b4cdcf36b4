"""Preloading small files by the batch.

Deciding about one file costs the worker's first process more than fetching it costs a lane. A batch takes one passage,
one reservation and two calls. Only the plain case is handled: a worker with no peers to ask, a read that succeeds in
time, and room to keep it. Any other file goes the usual way, as does one that a reader misses meanwhile, and takes
along the read that was begun for it. So no reader waits for a batch, and nothing is fetched twice.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Container, Hashable, Sequence
from typing import NamedTuple

from stoker.api.objects import File
from stoker.api.source_config import SourceConfig
from stoker.cache_worker.filling.gate import Urgency
from stoker.cache_worker.filling.lane_link import Ticket
from stoker.cache_worker.filling.lanes import Lanes
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.peers.roster import Roster
from stoker.cache_worker.tiers.cache import Cache
from stoker.cache_worker.tiers.payload import WORTH_A_THREAD
from stoker.protocol.channel import Disconnected
from stoker.protocol.lane_messages import WriteFiles

BATCH_FILES = 32
"""Their keys and versions, or their cache files' paths, fit one packet."""


class _Begun(NamedTuple):
    ticket: Ticket
    configs: tuple[SourceConfig, ...]


class Bulk:
    def __init__(
        self,
        uid: str,
        cache: Cache,
        roster: Roster,
        link: SourceLink,
        lanes: Lanes,
        filling: Container[Hashable],
        fetched: Callable[[int], None],
    ) -> None:
        """`filling` has the blocks that are coming the usual way. `fetched` is told each stored file's size."""
        self._uid, self._cache, self._roster, self._link, self._lanes = uid, cache, roster, link, lanes
        self._filling, self._fetched = filling, fetched
        self._begun: dict[bytes, _Begun] = {}

    def takes(self, file: File) -> bool:
        owns_all = bool(self._roster.me.weight) and not self._roster.others
        return file.stored.size < WORTH_A_THREAD and self._lanes.is_started and owns_all

    def claim(self, file: File) -> Ticket | None:
        """The read that was begun for this file, unless the source's settings have changed. It is the caller's now."""
        begun = self._begun.pop(file.id, None)
        return begun.ticket if begun and begun.configs is self._link.configs else None

    @contextlib.asynccontextmanager
    async def loading(self, files: Sequence[File]) -> AsyncIterator[list[File]]:
        """Yields those that it has stored. The others' reads can be claimed until the end."""
        taken: list[File] = []
        stored: list[File] = []
        try:
            # At this size the gate's limit on bytes is also its limit on reads.
            async with self._lanes.source_gate.passage(Urgency.PRELOAD, len(files) * WORTH_A_THREAD, self._uid):
                taken = list(filter(self._is_untouched, files))
                with contextlib.suppress(Disconnected):
                    stored = await self._load(taken)
            yield stored
        finally:
            for file in taken:
                self._begun.pop(file.id, None)

    def _is_untouched(self, file: File) -> bool:
        return file.id not in self._begun and (file.id, 0) not in self._filling and not self._cache.has_any(file)

    async def _load(self, files: Sequence[File]) -> list[File]:
        lane, configs = self._lanes.least_busy(), self._link.configs
        if not (files and lane and self._link.usable):
            return []
        lane.use_sources(self._uid, configs)
        tickets = {file.id: Ticket(lane) for file in files}
        self._begun |= {object_id: _Begun(ticket, configs) for object_id, ticket in tickets.items()}
        arrived = await lane.begin(self._uid, [(tickets[file.id], file.stored) for file in files])

        async def write(paths: dict[bytes, str]) -> None:
            await lane.write(WriteFiles([(tickets[object_id].number, path) for object_id, path in paths.items()]))

        def is_unclaimed(object_id: bytes) -> bool:
            return object_id in self._begun and self._begun[object_id].ticket is tickets[object_id]

        ready = [file for file in files if tickets[file.id].number in arrived and is_unclaimed(file.id)]
        await self._cache.put_many(ready, write, is_unclaimed)
        stored = [file for file in ready if self._cache.has_any(file) and is_unclaimed(file.id)]
        for file in stored:
            del self._begun[file.id]
            self._fetched(file.stored.size)
        return stored
