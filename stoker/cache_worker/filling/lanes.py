"""A worker's processes.

The first keeps every ledger and decides everything, so there is one budget and nothing to lock. The others are lanes:
they do what takes the processor, which is talking to stores and peers and moving the bytes. A lane holds a block under
a ticket until it is told which file to write it to. It has no state, so one that dies costs only its reads in flight.
"""

import asyncio
import contextlib
import logging
import math
import os
import socket
import time
from collections.abc import Iterator
from operator import attrgetter

from stoker.api.errors import PeerDown
from stoker.api.objects import StoredObject
from stoker.cache_worker.filling.gate import Gate, Urgency
from stoker.cache_worker.filling.lane_link import LaneLink, Ticket
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.peers.client import PeerClient
from stoker.cache_worker.peers.roster import PATIENCE_SECONDS, Roster
from stoker.cache_worker.tiers.payload import WORTH_A_THREAD, Bytes, Payload
from stoker.protocol import lane_messages as messages
from stoker.protocol.cache_files import BLOCK_SIZE, block_length
from stoker.protocol.channel import Channel, Handler
from stoker.protocol.children import run_child
from stoker.protocol.config import Member, WorkerConfig
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.peer_messages import Absent, Data, Get
from stoker.protocol.process import spawn, until_first

log = logging.getLogger(__name__)

_RESTART_SECONDS = 0.5
_STRAIN_SECONDS, _STRAIN_SHARE = 0.5, 0.7


def _has_spare_core() -> bool:
    """Beside one for the first process, and one for the server and its readers."""
    return len(os.sched_getaffinity(0)) > 2


async def read_peer(client: PeerClient, member: Member, request: Get) -> Bytes | Absent:
    message, body = await client.call(member, request, PATIENCE_SECONDS)
    if isinstance(message, Absent):
        return message
    if not isinstance(message, Data) or len(body) != block_length(request.file.stored.size, request.block):
        raise PeerDown(f"worker {member.name} sent something other than the block")
    return Bytes(body)


class Lanes:
    """A call that was with a lane when it died raises `Disconnected`, and can be repeated at once."""

    def __init__(self, roster: Roster, answer_peer: Handler, listener: socket.socket | None, tls_dir: str) -> None:
        self.processes = 1
        """As configured, whether or not they run yet."""
        self.source_gate = Gate()
        self.peer_gate = Gate()
        """Apart from the source's: two workers with full gates would otherwise wait for each other."""
        self._roster = roster
        self._answer_peer = answer_peer
        self._listener = listener
        self._tls_dir = tls_dir
        self._identity = messages.Identify("", "")
        self._keepers: list[asyncio.Task[None]] = []
        self._lanes: list[LaneLink] = []
        self._busy = 0
        self._needed = asyncio.Event()
        """A worker with no peers starts no lane until there is work for one, which keeps a mount's start short."""
        self._clocks = -math.inf, 0.0
        """When this thread's time was last read, and what it was. The process's own start is no strain."""
        if listener:
            self._needed.set()

    @property
    def is_started(self) -> bool:
        return bool(self._lanes)

    def least_busy(self) -> LaneLink | None:
        alive = (lane for lane in self._lanes if not lane.channel.closed.done())
        return min(alive, key=attrgetter("busy"), default=None)

    def configure(self, config: WorkerConfig) -> None:
        processes = self.processes = config.runtime.processes
        self._fit_gates()
        self._identity = messages.Identify(config.name, config.runtime.secret)
        while len(self._keepers) < processes - 1:
            self._keepers.append(spawn(self._keep_one()))
        while len(self._keepers) > processes - 1:
            self._keepers.pop().cancel()
        for lane in self._lanes:
            lane.channel.notify(self._identity)
            for uid in lane.sources.keys() - {dataset.uid for dataset in config.datasets}:
                del lane.sources[uid]
                lane.channel.notify(messages.UseSources(uid))

    async def close(self) -> None:
        for task in self._keepers:
            task.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def read_source(
        self, uid: str, link: SourceLink, stored: StoredObject, block: int, urgency: Urgency
    ) -> Payload:
        source, offset, length = await link.get(), block * BLOCK_SIZE, block_length(stored.size, block)
        with self._sharing_out(length, urgency) as lane:
            if not lane:
                return Bytes(await source.read(stored, offset, length))
            lane.use_sources(uid, link.configs)
            ticket = Ticket(lane)
            await lane.channel.call(messages.ReadSource(uid, stored, offset, length, ticket.number))
            return ticket

    async def read_peer(self, member: Member, request: Get) -> Payload | Absent:
        length = block_length(request.file.stored.size, request.block)
        with self._sharing_out(length, request.urgency) as lane, self._roster.watching(member):
            if not lane:
                return await read_peer(self._roster.client, member, request)
            ticket = Ticket(lane)
            reply = await lane.channel.call(messages.ReadPeer(member, request, ticket.number))
            return reply.message if isinstance(reply.message, Absent) else ticket

    @contextlib.contextmanager
    def _sharing_out(self, length: int, urgency: int) -> Iterator[LaneLink | None]:
        """None for this process. It has the deciding to do, which for small blocks is work enough; but a reader who
        waits is served fastest from here, where nothing queues."""
        lane = self.least_busy()
        if urgency != Urgency.DEMAND and not self._needed.is_set() and (length < WORTH_A_THREAD or self._is_strained()):
            self._needed.set()
        shares = length >= WORTH_A_THREAD or urgency == Urgency.DEMAND
        if lane and shares and lane.busy > self._busy * len(self._lanes):
            lane = None
        self._count(lane, 1)
        try:
            yield lane
        finally:
            self._count(lane, -1)

    def _is_strained(self) -> bool:
        """Large blocks are written in threads, so a lane repays its start only once receiving them fills this one, and
        only if there is a core for it."""
        (then, used), now = self._clocks, time.monotonic()
        if now - then < _STRAIN_SECONDS or not _has_spare_core():
            return False
        self._clocks = now, time.thread_time()
        return self._clocks[1] - used > _STRAIN_SHARE * (now - then)

    def _fit_gates(self) -> None:
        """Short of cores, a lane's share of the blocks would only queue in this process, and slow it by a sixth."""
        self.source_gate.width = self.peer_gate.width = self.processes if self._lanes or _has_spare_core() else 1

    def _count(self, lane: LaneLink | None, more: int) -> None:
        if lane:
            lane.busy += more
        else:
            self._busy += more

    async def _keep_one(self) -> None:
        await self._needed.wait()
        while True:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            lane = LaneLink(Channel(ours, messages.FromLane, self._answer_peer))
            try:
                with theirs:
                    arguments = [str(theirs.fileno()), self._tls_dir]
                    process = run_child("stoker.cache_worker.filling.lane", arguments, [theirs.fileno()])
                    await until_first(process, self._use(lane))
            finally:
                lane.channel.close()
            log.warning("one of the worker's processes ended; starting it again")
            await asyncio.sleep(_RESTART_SECONDS)

    async def _use(self, lane: LaneLink) -> None:
        listener = [Descriptor(os.dup(self._listener.fileno()))] if self._listener else []
        await lane.channel.call(self._identity, *listener)
        lane.channel.notify(self._identity)  # it may have changed while the process started
        self._lanes.append(lane)
        self._fit_gates()
        try:
            await asyncio.shield(lane.channel.closed)
        finally:
            self._lanes.remove(lane)
