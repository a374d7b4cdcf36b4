"""The room for drafts: part of the last tier, taken from the cache as it is needed, and never evicted."""

import errno
from pathlib import Path

from stoker.api.errors import Refusal
from stoker.cache_worker.tiers.cache import Cache
from stoker.cache_worker.tiers.eviction import Standing, charge

_SHARE = 0.8
"""Of the tier, for all datasets together. The rest keeps reads going."""


class Staging:
    def __init__(self, uid: str, cache: Cache) -> None:
        self._tier = cache.tiers[-1]
        # Not among the dataset's other files, which go with it.
        self.folder = self._tier.root / "staging" / uid
        self.is_durable = not self._tier.is_memory
        self.quota = 0
        self._charges: dict[Path, int] = {}
        self._used = 0

    @property
    def size(self) -> int:
        return min(int(self._tier.size * _SHARE), self.quota or self._tier.size)

    @property
    def free(self) -> int:
        return max(min(int(self._tier.size * _SHARE) - self._tier.staged, self.size - self._used), 0)

    async def resize(self, path: Path, size: int) -> None:
        """Call it before a draft grows."""
        if (more := charge(size) - self._charges.get(path, 0)) <= 0:
            return self.note(path, size)
        if more <= self.free:
            async with self._tier.reserve(more, Standing.KEPT) as granted:
                if granted and more <= self.free:
                    return self.note(path, size)
        raise Refusal(errno.ENOSPC)

    def note(self, path: Path, size: int | None) -> None:
        """None for a draft that is gone."""
        cost = 0 if size is None else charge(size)
        more = cost - self._charges.pop(path, 0)
        if cost:
            self._charges[path] = cost
        self._used += more
        self._tier.staged += more
        self._tier.account(path, cost)
