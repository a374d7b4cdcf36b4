"""The read path of a miss: this node's cache, then the block's owner, then the source; once, however many wait.

`get` is for this node's readers, and `own` is where it ends on the owner. An owner asks other workers only for what
they already have, so two workers that disagree about the members cannot wait for each other.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from stoker.api.errors import AccessDenied, StokerError, VersionGone
from stoker.api.objects import File
from stoker.cache_worker.filling.bulk import Bulk
from stoker.cache_worker.filling.gate import Gate, Urgency
from stoker.cache_worker.filling.lanes import Lanes
from stoker.cache_worker.filling.ranges import Ranges
from stoker.cache_worker.filling.replication import Replication
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.peers.share import Share
from stoker.cache_worker.single_flight import SingleFlight
from stoker.cache_worker.tiers.cache import Cache
from stoker.cache_worker.tiers.eviction import Standing
from stoker.cache_worker.tiers.payload import FilePart, Payload, in_memory
from stoker.protocol.cache_files import BLOCK_SIZE, block_length, block_name
from stoker.protocol.channel import Disconnected
from stoker.protocol.config import Member
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.peer_messages import Absent, Get
from stoker.protocol.worker_messages import Located

log = logging.getLogger(__name__)

T = TypeVar("T")
Found = Located | Descriptor
"""Where a block is in the cache, or a memory file that holds it if the cache cannot."""


class Filler:
    def __init__(self, uid: str, cache: Cache, share: Share, link: SourceLink, lanes: Lanes) -> None:
        self.uid = uid
        self.cache = cache
        self.share = share
        self.replication = Replication(uid, share)
        self.fetches = self.fetched_bytes = self.peer_bytes = 0
        self.problem: StokerError | None = None
        """Set while the store refuses the credentials."""
        self.ranges: Ranges | None = None
        """If the Dataset asks for them."""
        self._link = link
        self._lanes = lanes
        self._copying: SingleFlight[Found | None] = SingleFlight()
        self._owning: SingleFlight[Found] = SingleFlight()
        self.bulk = Bulk(uid, cache, share.roster, link, lanes, self._owning, self._fetched)

    @property
    def processes(self) -> int:
        return self._lanes.processes

    async def get(self, file: File, block: int, urgency: Urgency, gather: bool = True) -> Found:
        """With `gather`, a large object that fits this node also comes together in one file, for passthrough."""
        if urgency is Urgency.DEMAND and (early := await self.before_the_ledger(file, block)):
            return early
        await self.cache.loaded()
        found: Found | None = self.cache.find(file, block)
        if not found and (owners := self.share.route(file, block)):
            found = await self._copy(owners, file, block, urgency, fill=True)
        found = found or await self.own(file, block, urgency)
        if gather and isinstance(found, Located) and found.name == block_name(file.id, block):
            return await self._gather(file, block) or found
        return found

    async def alone(self, file: File, block: int, within: int, length: int) -> bytes | bytearray | None:
        """Just these bytes of a block, from the source. None if the block is cached somewhere, or is to be."""
        if not self.ranges or file.stored.size <= BLOCK_SIZE or (file.id, block) in self._owning:
            return None
        await self.cache.loaded()
        if self.cache.find(file, block) or not self.ranges.is_alone(file.id, file.stored.size, block, within, length):
            return None
        if (owners := self.share.route(file, block)) and await self._copy(owners, file, block, Urgency.DEMAND, False):
            return None

        async def read() -> bytes | bytearray:
            return await (await self._link.get()).read(file.stored, block * BLOCK_SIZE + within, length)

        async with self._lanes.source_gate.passage(Urgency.DEMAND, length, self.uid):
            return await self._from_source(read, length)

    async def before_the_ledger(self, file: File, block: int) -> Descriptor | None:
        """A large cache takes a while to load, and no reader waits for that. Otherwise None."""
        if not self.cache.is_slow_in_coming:
            return None
        with contextlib.suppress(OSError):
            if part := self.cache.open_unlisted(file, block):
                return await in_memory(part)
        return await self.past_the_cache(file, block)

    async def part(self, file: File, block: int) -> FilePart:
        """A block, for the worker itself to read."""
        found = await self.get(file, block, Urgency.DEMAND, gather=False)
        if isinstance(found, Located):
            if part := self.cache.open(file, block):
                return part
            found = await self.past_the_cache(file, block)
        return FilePart(found, 0, block_length(file.stored.size, block))

    async def own(self, file: File, block: int, urgency: Urgency) -> Found:
        async def fill() -> Found:
            if located := self.cache.find(file, block):  # filled while this waited at the gate
                return located
            payload = await self._ask(self.share.former_owners(file, block), file, block, urgency, fill=False)
            payload = payload or await self._download(file, block, urgency)
            found = await self._store(file, block, payload, urgency, owned=bool(self.share.roster.me.weight))
            if isinstance(found, Located):
                self.replication.offer(file, block)
            return found

        await self.cache.loaded()
        located = self.cache.find(file, block)
        return located or await self._once(self._owning, self._lanes.source_gate, file, block, urgency, fill)

    async def keep(self, file: File, block: int, holder: Member | None = None) -> bool:
        """Whether this node now holds the block as its owner. One that is missing is taken from `holder`."""
        await self.cache.loaded()
        if holder and not self.cache.find(file, block):
            if not self.cache.space.place(block_length(file.stored.size, block), Standing.KEPT, False, False):
                return False
            await self._copy([holder], file, block, Urgency.PRELOAD, fill=False)
        return await self.cache.keep(file, block, self.share.owns_whole(file))

    async def past_the_cache(self, file: File, block: int) -> Descriptor:
        """For a block that was evicted as it arrived, or that the disk does not give back."""

        async def fetch() -> Descriptor:
            return await in_memory(await self._download(file, block, Urgency.DEMAND))

        async with self._lanes.source_gate.passage(Urgency.DEMAND, block_length(file.stored.size, block), self.uid):
            return await _despite_lanes(fetch)

    def close(self) -> None:
        for each in (self._copying, self._owning, self.replication):
            each.cancel()
        self.cache.close()

    async def _copy(self, peers: list[Member], file: File, block: int, urgency: Urgency, fill: bool) -> Found | None:
        async def copy() -> Found | None:
            if located := self.cache.find(file, block):
                return located
            payload = await self._ask(peers, file, block, urgency, fill)
            return await self._store(file, block, payload, urgency, self.share.owns(file, block)) if payload else None

        return await self._once(self._copying, self._lanes.peer_gate, file, block, urgency, copy)

    async def _ask(
        self, peers: Iterable[Member], file: File, block: int, urgency: Urgency, fill: bool
    ) -> Payload | None:
        for member in filter(self.share.roster.answers, peers):
            try:
                reply = await self._lanes.read_peer(member, Get(self.uid, file, block, urgency, fill))
            except (VersionGone, Disconnected):
                raise
            except StokerError as error:
                log.info("%s: %s", file.stored.key, error)
                continue
            if not isinstance(reply, Absent):
                self.peer_bytes += block_length(file.stored.size, block)
                return reply
            self.share.note_birth(member, reply.born)
        return None

    async def _download(self, file: File, block: int, urgency: Urgency) -> Payload:
        async def read() -> Payload:
            if begun := self.bulk.claim(file):
                await begun.finish()
                return begun
            return await self._lanes.read_source(self.uid, self._link, file.stored, block, urgency)

        return await self._from_source(read, block_length(file.stored.size, block))

    async def _from_source(self, read: Callable[[], Awaitable[T]], length: int) -> T:
        try:
            payload = await self._link.repeat_if_replaced(read)
        except AccessDenied as error:
            self.problem = error
            raise
        self._fetched(length)
        return payload

    def _fetched(self, length: int) -> None:
        self.problem = None
        self.fetches += 1
        self.fetched_bytes += length

    async def _store(self, file: File, block: int, payload: Payload, urgency: Urgency, owned: bool) -> Found:
        # An owned block gets a file of its own unless all are owned: a spare whole file must be free to go.
        wanted, whole = (Standing.KEPT, self.share.owns_whole(file)) if owned else (Standing.SPARE, True)
        await self.cache.put(file, block, payload, wanted, whole, for_reader=urgency is not Urgency.PRELOAD)
        return self.cache.find(file, block) or await in_memory(payload)

    async def _gather(self, file: File, block: int) -> Located | None:
        wanted = Standing.KEPT if self.share.owns_whole(file) else Standing.SPARE
        if await self.cache.begin_whole(file, wanted) and (part := self.cache.open(file, block)):
            await self.cache.put_in_whole(file, block, part)
        return self.cache.find(file, block)

    async def _once(
        self,
        flights: SingleFlight[T],
        gate: Gate,
        file: File,
        block: int,
        urgency: Urgency,
        work: Callable[[], Coroutine[Any, Any, T]],
    ) -> T:
        """The gate comes before the flight, so a reader never joins one that is still queueing at a lower urgency."""
        key = (file.id, block)
        passage = gate.passage(urgency, block_length(file.stored.size, block), self.uid)
        async with contextlib.nullcontext() if key in flights else passage:
            return await flights.do(key, lambda: _despite_lanes(work))


async def _despite_lanes(work: Callable[[], Awaitable[T]]) -> T:
    while True:
        with contextlib.suppress(Disconnected):
            return await work()
