"""The space that one dataset may take on this node: which tier a new file goes to, and its quota."""

import contextlib
import random
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from stoker.cache_worker.tiers import eviction
from stoker.cache_worker.tiers.eviction import Policy, Standing, charge
from stoker.cache_worker.tiers.tier import Tier
from stoker.protocol.cache_files import BLOCK_SIZE

_LAST = -1


class Place(NamedTuple):
    tier: int
    standing: Standing


class Allotment:
    """Memory comes first in `tiers`. The last one also has the catalogs, the rolling area and the windows."""

    def __init__(self, uid: str, tiers: Sequence[Tier]) -> None:
        self.tiers = tiers
        self.shelves = [tier.shelf(uid) for tier in tiers]
        self.policy = Policy()
        self.quota = 0
        self.windows = 0
        self._writing = 0
        for shelf in self.shelves:
            shelf.policy = self.policy

    @property
    def rolling_area(self) -> int:
        return eviction.rolling_area(self._passing_capacity, charge(BLOCK_SIZE))

    @property
    def window(self) -> int:
        """What one announced order may pin."""
        return eviction.window_area(self._passing_capacity) // max(self.tiers[_LAST].windows, 1)

    def count_windows(self, more: int) -> None:
        self.windows += more
        self.tiers[_LAST].windows += more

    def room(self, wanted: Standing) -> int:
        return self._within_quota(sum(max(tier.room(self.policy, wanted), 0) for tier in self.tiers), wanted)

    def potential(self, wanted: Standing) -> int:
        """What the dataset could have in all, if the new part stood as `wanted`."""
        counted = [Standing.KEPT] if wanted is Standing.KEPT else [Standing.KEPT, Standing.IDLE, Standing.SPARE]
        return self.room(wanted) + sum(shelf.charges[standing] for shelf in self.shelves for standing in counted)

    def has_room(self, tier: int, size: int, wanted: Standing) -> bool:
        return self._within_quota(self.tiers[tier].room(self.policy, wanted), wanted) >= charge(size)

    def place(self, size: int, wanted: Standing, for_reader: bool, pinned: bool) -> Place | None:
        """A preload gets only spare room. A reader's block also displaces its own dataset's, or else rolls."""
        cost = charge(size)
        if not (pinned and wanted is Standing.SPARE):
            rooms = [self._within_quota(tier.room(self.policy, wanted), wanted) for tier in self.tiers]
            if roomy := [index for index, room in enumerate(rooms) if room >= cost]:
                return Place(max(roomy, key=lambda index: self._appeal(index, cost)), wanted)
            if self.policy.lru and for_reader:
                own = [shelf.charges[wanted] for shelf in self.shelves]
                if weights := {at: own[at] for at, room in enumerate(rooms) if own[at] and room + own[at] >= cost}:
                    return Place(random.choices(list(weights), list(weights.values()))[0], wanted)
        if (pinned or for_reader) and cost <= self._passing_capacity // 2:
            return Place(_LAST, Standing.AHEAD if pinned else Standing.ROLLING)
        return None

    @contextlib.asynccontextmanager
    async def reserve(self, place: Place, size: int) -> AsyncIterator[bool]:
        self._writing += charge(size)
        try:
            if self.enforce_quota(place.standing, charge(size)):
                async with self.tiers[place.tier].reserve(charge(size), place.standing, self.policy) as granted:
                    yield granted
            else:
                yield False
        finally:
            self._writing -= charge(size)

    def enforce_quota(self, wanted: Standing = Standing.KEPT, incoming: int = 0) -> bool:
        if not self.quota:
            return True
        rolling = wanted is Standing.ROLLING
        limit = eviction.rolling_area(self.quota, incoming * rolling) - self._writing * rolling
        candidates = eviction.victims(self.shelves, max(limit, 0), self.policy, wanted)
        while sum(sum(shelf.charges) for shelf in self.shelves) + self._writing > self.quota:
            if not (victim := next(candidates, None)):
                return False
            shelf, key, standing = victim
            shelf.displace(key, standing)
        return True

    @property
    def _passing_capacity(self) -> int:
        capacity = self.tiers[_LAST].capacity
        return min(capacity, self.quota) if self.quota else capacity

    def _within_quota(self, room: int, wanted: Standing) -> int:
        if not self.quota:
            return room
        return min(
            room, eviction.room(self.shelves, self.quota, bool(self.windows), self.policy, wanted) - self._writing
        )

    def _appeal(self, index: int, cost: int) -> tuple[bool, bool, float]:
        """Free space before evicting; memory before disk; and disks filling evenly, so that reads use them all."""
        tier = self.tiers[index]
        return tier.used + cost <= tier.size, tier.is_memory, -tier.used / tier.size
