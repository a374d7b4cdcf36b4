"""What to keep and what to evict. Bookkeeping only: nothing here touches a disk.

Training reads everything once an epoch. When the data is larger than the cache, LRU has always just thrown out what is
needed next, and hits almost nothing. So under `Epoch` a dataset in use keeps what it has, and what no longer fits
passes through a small rolling area. The hit rate is then the share of the data that the cache holds.

The same rules serve a tier, over the datasets in it, and a quota, over the tiers of one dataset.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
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
    """Not known to be in a snapshot that anyone uses."""
    SPARE = 1
    """Another node owns it."""
    IDLE = 2
    """Not read since the dataset came into use."""
    ROLLING = 3
    """There was no room to keep it."""
    AHEAD = 4
    """Spare or rolling, but in the window of an announced order."""
    KEPT = 5


@dataclass(eq=False)
class Policy:
    """One dataset's, shared by its ledgers."""

    priority: int = 0
    lru: bool = False
    in_use: bool = False
    last_used: float = 0


def charge(size: int) -> int:
    """What a file takes from the budget: its pages, its name, and for a large one its marks and extent tree."""
    extra = _PAGE + 64 * block_count(size) if size > BLOCK_SIZE else 0
    return -(-(size + extra) // _PAGE) * _PAGE + _DIRECTORY_ENTRY


def rolling_area(capacity: int, incoming: int = 0) -> int:
    return min(max(min(capacity // 16, 4 * GIB), 4 * incoming), capacity // 2)


def window_area(capacity: int) -> int:
    return min(capacity // 4, 16 * GIB)


class Totals(list[int]):
    """Bytes by standing."""

    def __init__(self) -> None:
        super().__init__([0] * len(Standing))


class Ledger:
    """One dataset's files in one tier, by standing and then from least to most recently read."""

    def __init__(self, tier_totals: Totals) -> None:
        self.policy = Policy()
        self.queues: list[dict[bytes, int]] = [{} for _ in Standing]
        self.sizes, self.charges, self.objects = Totals(), Totals(), Totals()
        self.changes = 0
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
        if standing is Standing.IDLE or standing is Standing.OBSOLETE:
            self.move(key, standing, Standing.KEPT)
        elif standing is not None:
            self.queues[standing][key] = self.queues[standing].pop(key)

    def move_all(self, old: Standing, new: Standing) -> None:
        self.queues[new].update(self.queues[old])
        self.queues[old] = {}
        self._tier_totals[new] += self.charges[old]
        self._tier_totals[old] -= self.charges[old]
        for totals in (self.sizes, self.charges, self.objects):
            totals[new] += totals[old]
            totals[old] = 0

    def _count(self, key: bytes, size: int, standing: Standing, sign: int) -> None:
        cost = sign * charge(size)
        self.changes += 1
        self.sizes[standing] += sign * size
        self.objects[standing] += sign * (len(key) == 16)
        self.charges[standing] += cost
        self._tier_totals[standing] += cost


_BEST_FIRST = sorted(Standing, reverse=True)
L = TypeVar("L", bound=Ledger)


def room(ledgers: Collection[Ledger], capacity: int, windows: bool, mine: Policy, wanted: Standing) -> int:
    """What a dataset can add as KEPT or SPARE, at the cost only of what it outranks.

    No rolling area is set aside until something needs one, so data that only just fits is kept whole.
    """
    taken = rolling = ahead = 0
    for ledger in ledgers:
        charges, its = ledger.charges, ledger.policy
        rolling, ahead = rolling + charges[Standing.ROLLING], ahead + charges[Standing.AHEAD]
        safe = its.priority >= mine.priority
        if wanted is Standing.KEPT:
            taken += charges[Standing.KEPT] * safe
        else:
            taken += charges[Standing.KEPT] + charges[Standing.IDLE]
            taken += charges[Standing.SPARE] * (its is mine or (safe and its.in_use))
    if rolling:
        taken += max(rolling_area(capacity), min(rolling, rolling_area(capacity, charge(BLOCK_SIZE))))
    return capacity - taken - max(ahead, window_area(capacity) * windows)


def victims(
    ledgers: Collection[L], rolling_limit: int, mine: Policy | None, wanted: Standing
) -> Iterator[tuple[L, bytes, Standing]]:
    """Files in the order they should go for one of `mine`. The caller removes each before it asks for the next."""

    def rank(ledger: L) -> tuple[bool, int, bool, float]:
        its = ledger.policy
        return its.in_use or its is mine, its.priority, its is not mine, its.last_used

    stages = [(Standing.OBSOLETE, 0), (Standing.ROLLING, rolling_limit), (Standing.SPARE, 0)]
    if wanted is not Standing.SPARE:
        stages += [(Standing.IDLE, 0), (Standing.KEPT, 0), (Standing.ROLLING, 0), (Standing.AHEAD, 0)]
    for standing, floor in stages:
        holding = sorted((ledger for ledger in ledgers if ledger.queues[standing]), key=rank)
        left = sum(ledger.charges[standing] for ledger in holding)
        for ledger in holding:
            while left > floor and (batch := list(islice(ledger.queues[standing].items(), _BATCH))):
                for key, size in batch:
                    if left > floor:
                        left -= charge(size)
                        yield ledger, key, standing
