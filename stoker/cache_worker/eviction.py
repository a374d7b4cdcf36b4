"""What to keep and what to evict. Bookkeeping only: nothing here touches a disk.

Training reads everything once an epoch. When the data is larger than the cache, LRU has always just thrown out what is
needed next, and hits almost nothing. So a dataset in use keeps what it has, and what no longer fits passes through a
small rolling area. The hit rate is then the share of the data that the cache holds.
"""

import time
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import islice
from typing import TypeVar

from stoker.api.quantities import GIB
from stoker.protocol.cache_files import BLOCK_SIZE, block_count

_PAGE = 4096
_DIRECTORY_ENTRY = 128
_BATCH = 64


class Standing(IntEnum):
    OBSOLETE = 0
    """Not known to be in the dataset's newest snapshot."""
    IDLE = 1
    """Not read since the dataset came into use."""
    ROLLING = 2
    KEPT = 3


def charge(size: int) -> int:
    """What a file takes from the budget: its pages, its name, and for a large one its marks and extent tree."""
    extra = _PAGE + 64 * block_count(size) if size > BLOCK_SIZE else 0
    return -(-(size + extra) // _PAGE) * _PAGE + _DIRECTORY_ENTRY


def rolling_area(capacity: int, incoming: int = 0) -> int:
    return min(max(min(capacity // 16, 4 * GIB), 4 * incoming), capacity // 2)


class Totals(list[int]):
    """Bytes by standing."""

    def __init__(self) -> None:
        super().__init__([0] * len(Standing))


class Ledger:
    """One dataset's files in one tier, by standing and then from least to most recently read."""

    def __init__(self, tier_totals: Totals) -> None:
        self.queues: list[dict[bytes, int]] = [{} for _ in Standing]
        self.sizes, self.charges, self.objects = Totals(), Totals(), Totals()
        self.idle_since = 0.0
        self._tier_totals = tier_totals

    def standing(self, key: bytes) -> Standing | None:
        for standing in _BEST_FIRST:
            if key in self.queues[standing]:
                return standing
        return None

    def add(self, key: bytes, size: int, standing: Standing) -> None:
        self.queues[standing][key] = size
        self._count(key, size, standing, 1)

    def remove(self, key: bytes, standing: Standing) -> int:
        size = self.queues[standing].pop(key)
        self._count(key, size, standing, -1)
        return size

    def move(self, key: bytes, old: Standing, new: Standing) -> None:
        self.add(key, self.remove(key, old), new)

    def touch(self, key: bytes) -> None:
        standing = self.standing(key)
        if standing is Standing.IDLE:
            self.move(key, standing, Standing.KEPT)
        elif standing is not None:
            self.queues[standing][key] = self.queues[standing].pop(key)

    def demote(self, to: Standing) -> None:
        """Lower everything that stands higher."""
        self.idle_since = time.monotonic()
        for standing in range(to + 1, len(Standing)):
            self.queues[to].update(self.queues[standing])
            self.queues[standing] = {}
            self._tier_totals[to] += self.charges[standing]
            self._tier_totals[standing] -= self.charges[standing]
            for totals in (self.sizes, self.charges, self.objects):
                totals[to] += totals[standing]
                totals[standing] = 0

    def _count(self, key: bytes, size: int, standing: Standing, sign: int) -> None:
        cost = sign * charge(size)
        self.sizes[standing] += sign * size
        self.objects[standing] += sign * (len(key) == 16)
        self.charges[standing] += cost
        self._tier_totals[standing] += cost


_BEST_FIRST = sorted(Standing, reverse=True)
L = TypeVar("L", bound=Ledger)


def room_to_keep(totals: Totals, capacity: int) -> int:
    """No rolling area is set aside until something needs one, so data that only just fits is kept whole."""
    rolling = max(totals[Standing.ROLLING], rolling_area(capacity)) if totals[Standing.ROLLING] else 0
    return capacity - rolling - totals[Standing.KEPT]


def victims(ledgers: Iterable[L], totals: Totals, rolling_limit: int) -> Iterator[tuple[L, bytes, Standing]]:
    """Files in the order they should go. The caller removes each before it asks for the next."""
    by_age = sorted(ledgers, key=lambda ledger: ledger.idle_since)
    stages = (
        (Standing.OBSOLETE, 0),
        (Standing.IDLE, 0),
        (Standing.ROLLING, rolling_limit),
        (Standing.KEPT, 0),
        (Standing.ROLLING, 0),
    )
    for standing, floor in stages:
        for ledger in by_age:
            while totals[standing] > floor and (keys := list(islice(ledger.queues[standing], _BATCH))):
                for key in keys:
                    if totals[standing] > floor:
                        yield ledger, key, standing
