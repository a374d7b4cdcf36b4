"""The members of this worker's runtime, and which of them answer.

Nobody is polled while things work. A member that fails a call is passed over until it answers a ping again. One that
failed slowly cost a reader seconds, so it is left alone for longer each time.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from stoker.api.errors import PeerDown, StokerError
from stoker.cache_worker.peers.client import PeerClient
from stoker.cache_worker.peers.placement import Placement
from stoker.cache_worker.peers.wire import Frame
from stoker.protocol.channel import Message
from stoker.protocol.config import Member, WorkerConfig
from stoker.protocol.peer_messages import Ping
from stoker.protocol.process import spawn

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 15
"""How long a peer may wait for the source before the next in rank is asked."""
_PROBE_SECONDS = 0.2
_SLOW_SECONDS = 1
_MAX_PENALTY = 30
_FORGIVEN_SECONDS = 120
_WORTH_A_WARNING_SECONDS = 5


class Roster:
    def __init__(self, born: float, tls_dir: str) -> None:
        self.born = born
        self.client = PeerClient(tls_dir)
        self.me = Member(name="")
        self.others: list[Member] = []
        self.placement = Placement([self.me])
        self._probes: dict[Member, asyncio.Task[None]] = {}
        self._penalties: dict[str, tuple[float, float]] = {}

    def configure(self, config: WorkerConfig) -> None:
        self.client.secret = config.runtime.secret
        self.me = next((member for member in config.members if member.name == config.name), Member(name=config.name))
        self.others = [member for member in config.members if member.name != config.name]
        if (placement := Placement([self.me, *self.others])).owners != self.placement.owners:
            self.placement = placement
        for member in self._probes.keys() - self.others:
            self._probes.pop(member).cancel()

    def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()

    def answers(self, member: Member) -> bool:
        return member not in self._probes

    def before_me(self, key: bytes, block: int = 0) -> list[Member]:
        ranked = self.placement.ranked(key, block)
        return ranked[: ranked.index(self.me)] if self.me.weight else ranked

    def named(self, name: str) -> Member | None:
        return next((member for member in self.others if member.name == name), None)

    async def call(self, member: Member, request: Message, patience: float | None = PATIENCE_SECONDS) -> Frame:
        with self.watching(member):
            return await self.client.call(member, request, patience)

    @contextlib.contextmanager
    def watching(self, member: Member) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except PeerDown as error:
            if member not in self._probes and member in self.others:
                slow = time.monotonic() - started > _SLOW_SECONDS
                self._probes[member] = spawn(self._probe(member, self._penalty(member.name) if slow else 0, error))
            raise

    def _penalty(self, name: str) -> float:
        last, when = self._penalties.get(name, (0, 0))
        penalty = min(2 * last, _MAX_PENALTY) if last and time.monotonic() - when < _FORGIVEN_SECONDS else 1
        self._penalties[name] = penalty, time.monotonic()
        return penalty

    async def _probe(self, member: Member, penalty: float, cause: StokerError) -> None:
        warn_at: float | None = time.monotonic() + _WORTH_A_WARNING_SECONDS
        await asyncio.sleep(penalty)
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            try:
                await self.client.call(member, Ping(), PATIENCE_SECONDS)
                break
            except StokerError as error:
                cause = error
            if warn_at and time.monotonic() > warn_at:
                log.warning("going on without %s", cause)
                warn_at = None
        del self._probes[member]
