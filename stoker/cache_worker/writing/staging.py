"""The room for drafts: part of the last tier, taken from the cache as it is needed, and never evicted."""

import asyncio
import contextlib
import errno
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from stoker.api.errors import Refusal
from stoker.api.quantities import MIB
from stoker.cache_worker.tiers.cache import Cache
from stoker.cache_worker.tiers.eviction import Standing, charge

T = TypeVar("T")

PATIENCE_SECONDS = 60
FULL = (errno.ENOSPC, errno.EDQUOT)
_PASSING = (*FULL, errno.EROFS, errno.ENOENT, errno.EMFILE)
_RETRY_SECONDS = 0.1
_SHED = 16 * MIB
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

    def mend(self, folder: Path) -> None:
        """Make a mount's folder, also after a wipe."""
        if not self._tier.root.exists():
            self._tier.mend()
        folder.mkdir(parents=True, exist_ok=True)

    async def outlast(self, work: Callable[[], Awaitable[T]], folder: Path) -> T:
        """Repeat work on a mount's folder while the disk is full, read-only or wiped."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return await work()
            except OSError as error:
                if error.errno not in _PASSING or time.monotonic() > deadline:
                    raise
                if error.errno in FULL:
                    self._tier.shed(_SHED)
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(OSError):
                self.mend(folder)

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
