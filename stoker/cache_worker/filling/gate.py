"""A budget for reads in flight, shared out by urgency and among parties.

Each urgency may start a read only while the total in flight is below its own limit. The less urgent have lower limits,
so they leave room for a reader who waits, and stand back as readers take more. Parties take turns, and each has a small
allowance of its own, so one whose store has gone silent cannot stop the others.
"""

import asyncio
import contextlib
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from stoker.api.quantities import MIB


class Urgency(IntEnum):
    DEMAND = 0
    READ_AHEAD = 1
    PRELOAD = 2


class Limit(NamedTuple):
    reads: int
    bytes: int


LIMITS = {
    Urgency.DEMAND: Limit(256, 96 * MIB),
    Urgency.READ_AHEAD: Limit(192, 64 * MIB),
    Urgency.PRELOAD: Limit(96, 48 * MIB),
}
ALLOWANCE = Limit(32, 12 * MIB)
"""For a party's waiting readers, however full the gate."""


@dataclass(slots=True)
class _Use:
    reads: int = 0
    bytes: int = 0

    def add(self, size: int, sign: int) -> None:
        self.reads += sign
        self.bytes += sign * size

    def fits(self, size: int, limit: Limit, width: int = 1) -> bool:
        return self.reads < limit.reads * width and self.bytes + size <= limit.bytes * width


class Gate:
    def __init__(self) -> None:
        self.width = 1
        """The limits are for each of this many processes."""
        self._total = _Use()
        self._by_party: defaultdict[str, _Use] = defaultdict(_Use)
        self._waiting: dict[Urgency, dict[str, deque[tuple[int, asyncio.Future[None]]]]] = {
            each: {} for each in Urgency
        }

    @contextlib.asynccontextmanager
    async def passage(self, urgency: Urgency, size: int, party: str = "") -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[urgency].setdefault(party, deque()).append((size, turn))
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._count(party, size, -1)
            self._admit()

    def _admit(self) -> None:
        for urgency, queues in self._waiting.items():
            while any([self._admit_one(urgency, party) for party in list(queues)]):  # noqa: C419 - each has its turn
                pass
            if queues:
                return

    def _admit_one(self, urgency: Urgency, party: str) -> bool:
        """Whether the party's queue has moved. It then goes to the back."""
        queues = self._waiting[urgency]
        size, turn = queues[party][0]
        if not turn.cancelled():
            is_allowed = urgency is Urgency.DEMAND and self._by_party[party].fits(size, ALLOWANCE)
            if not is_allowed and not self._total.fits(size, LIMITS[urgency], self.width):
                return False
            self._count(party, size, 1)
            turn.set_result(None)
        queue = queues.pop(party)
        queue.popleft()
        if queue:
            queues[party] = queue
        return True

    def _count(self, party: str, size: int, sign: int) -> None:
        self._total.add(size, sign)
        self._by_party[party].add(size, sign)
        if not self._by_party[party].reads:
            del self._by_party[party]
