"""A budget for reads in flight, shared out by urgency.

Each urgency may start a read only while the total in flight is below its own limit. The less urgent have lower limits,
so they leave room for a reader who waits, and stand back as readers take more.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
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


class Gate:
    def __init__(self) -> None:
        self.width = 1
        """The limits are for each of this many processes."""
        self._reads = self._bytes = 0
        self._waiting: dict[Urgency, deque[tuple[int, asyncio.Future[None]]]] = {each: deque() for each in Urgency}

    @contextlib.asynccontextmanager
    async def passage(self, urgency: Urgency, size: int) -> AsyncIterator[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting[urgency].append((size, turn))
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._reads -= 1
                self._bytes -= size
            self._admit()

    def _admit(self) -> None:
        for urgency, queue in self._waiting.items():
            limit = LIMITS[urgency]
            while queue:
                size, turn = queue[0]
                if not turn.cancelled():
                    if self._reads >= limit.reads * self.width or self._bytes + size > limit.bytes * self.width:
                        return
                    self._reads += 1
                    self._bytes += size
                    turn.set_result(None)
                queue.popleft()
