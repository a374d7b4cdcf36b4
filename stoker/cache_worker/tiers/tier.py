"""One cache directory and its budget. Space is reserved before anything is written."""

import asyncio
import contextlib
import fcntl
import logging
import os
import shutil
import time
from collections.abc import AsyncIterator
from pathlib import Path

from stoker.api.errors import StokerError
from stoker.cache_worker.tiers import durability, eviction
from stoker.cache_worker.tiers.eviction import Policy, Standing, Totals
from stoker.cache_worker.tiers.shelf import DIRECTORY_OVERHEAD, Shelf
from stoker.cache_worker.tiers.unlinked import GRACE_SECONDS, Unlinked
from stoker.protocol.config import TierConfig
from stoker.protocol.descriptor import Descriptor

log = logging.getLogger(__name__)

LAYOUT = "stoker-v1"
"""All that Stoker writes or removes is below this name, whatever else the directory holds."""
_POLL_SECONDS = 0.002
_FEW_FILES = 20_000
"""They are loaded in a fraction of a second."""


class Tier:
    def __init__(self, config: TierConfig) -> None:
        self.size = config.size
        self.is_memory = config.medium == "Memory"
        self.root = Path(config.path, LAYOUT)
        self.incoming = self.root / "incoming"
        """Holds the bodies of S3 requests while they last."""
        self.windows = 0
        """The announced orders that share this tier's window area."""
        self.staged = 0
        """What drafts are charged."""
        self.shelves: dict[str, Shelf] = {}
        self.loaded = asyncio.Event()
        self._totals = Totals()
        self._unlinked = Unlinked()
        self._fixed: dict[Path, int] = {}
        self._fixed_total = 0
        self._writing = self._writing_kept = self._wanted = 0
        self._dirty = True
        try:
            self._lock = self._take_lock()
            self.born = os.fstat(self._lock.fd).st_mtime
            shutil.rmtree(self.incoming, ignore_errors=True)
            self.past = durability.past(self.root)
            for home in (self.root / "datasets").iterdir():
                self.shelf(home.name)
        except OSError as error:
            raise StokerError(f"cannot use the cache directory {config.path}: {error.strerror}") from None
        self._inherited = list(self.shelves.values())
        self.is_large = sum(shelf.guess_files() for shelf in self._inherited) > _FEW_FILES

    @property
    def used(self) -> int:
        return self._fixed_total + sum(self._totals) + self._writing + self._going + self._unlinked.stuck

    @property
    def _going(self) -> int:
        """Evicted, and expected back soon: evicting more would not help."""
        return self._unlinked.leaving + self._unlinked.unremoved

    @property
    def capacity(self) -> int:
        """What objects can have."""
        return self.size - self._fixed_total - self._unlinked.stuck

    def room(self, policy: Policy, wanted: Standing) -> int:
        holding = [shelf for shelf in self.shelves.values() if any(shelf.charges)]
        return eviction.room(holding, self.capacity, bool(self.windows), policy, wanted) - self._writing_kept

    def shelf(self, uid: str) -> Shelf:
        if uid not in self.shelves:
            self.shelves[uid] = Shelf(self.root / "datasets" / uid, self._totals, self._unlinked)
            self.account(self.shelves[uid].home, DIRECTORY_OVERHEAD)
        return self.shelves[uid]

    def account(self, path: Path, size: int) -> None:
        """Charge for something that cannot be evicted, such as a catalog."""
        self._fixed_total += size - self._fixed.pop(path, 0)
        if size:
            self._fixed[path] = size

    async def load(self) -> None:
        for shelf in self._inherited:
            await shelf.load(self.past)
        with contextlib.suppress(OSError):
            if self.needs_checking:
                durability.mark(self.root, time.time_ns())
            (self.root / durability.RUNNING).touch()
        self.loaded.set()

    @property
    def needs_checking(self) -> bool:
        """Whether none of its files may be served before it is loaded."""
        return self.past.rebooted or not self.past.stamped

    def close(self) -> None:
        if self.loaded.is_set():
            with contextlib.suppress(OSError):
                (self.root / durability.RUNNING).unlink()

    def mend(self) -> None:
        """Make again what a wipe has removed."""
        with contextlib.suppress(OSError, StokerError):
            if not os.fstat(self._lock.fd).st_nlink:
                self._lock = self._take_lock()
                log.warning("the cache directory %s was wiped, and fills again", self.root.parent)
                durability.mark(self.root, time.time_ns())
                (self.root / durability.RUNNING).touch()
            (self.root / "datasets").mkdir(exist_ok=True)
            for shelf in self.shelves.values():
                shelf.make_directories()

    def shed(self, size: int) -> None:
        """For a disk that has filled up before the budget has."""
        wanted = sum(self._totals) - size
        for shelf, key, standing in eviction.victims(self.shelves.values(), 0, None, Standing.KEPT):
            if sum(self._totals) <= wanted:
                break
            shelf.displace(key, standing)

    async def remove_shelf(self, uid: str) -> None:
        await self.loaded.wait()
        if shelf := self.shelves.pop(uid, None):
            await asyncio.to_thread(shutil.rmtree, shelf.home, ignore_errors=True)
            for standing in Standing:
                self._totals[standing] -= shelf.charges[standing]
            for path in [path for path in self._fixed if path.is_relative_to(shelf.home)]:
                self.account(path, 0)

    @contextlib.asynccontextmanager
    async def reserve(self, charge: int, standing: Standing, policy: Policy | None = None) -> AsyncIterator[bool]:
        """Yields whether there is room. Before leaving, enter what was written in a shelf, or `account` for it."""
        kept = charge if standing in (Standing.KEPT, Standing.SPARE) else 0
        self._writing_kept += kept
        granted = False
        try:
            granted = await self._make_room(charge, standing, policy)
            self._writing += charge * granted
            self._dirty = True
            yield granted
        finally:
            self._writing -= charge * granted
            self._writing_kept -= kept

    async def maintain(self) -> None:
        await self.loaded.wait()
        synced = time.monotonic()
        while True:
            try:
                if not os.fstat(self._lock.fd).st_nlink or not all(map(Shelf.has_directories, self.shelves.values())):
                    self.mend()
                self._unlinked.check(stuck_too=True)
                await self._make_room(0, Standing.KEPT, None)  # the size may have been lowered
                if self._dirty and not self.is_memory and time.monotonic() - synced > durability.SYNC_SECONDS:
                    self._dirty, synced = False, time.monotonic()
                    await asyncio.to_thread(durability.sync, self.root)
            except OSError as error:
                log.warning("the cache directory %s is failing: %s", self.root, error.strerror)
                self._dirty = True
            await asyncio.sleep(1)

    def mark_dirty(self) -> None:
        self._dirty = True

    async def _make_room(self, charge: int, standing: Standing, policy: Policy | None) -> bool:
        if self.used + charge <= self.size:
            return True
        if charge > self.capacity:
            return False
        self._wanted += charge
        try:
            deadline = time.monotonic() + 2 * GRACE_SECONDS
            while True:
                self._unlinked.check()
                self._evict_for(charge, standing, policy)
                if self.used + charge <= self.size:
                    return True
                if not self._unlinked.leaving or time.monotonic() > deadline:
                    return False
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._wanted -= charge

    def _evict_for(self, charge: int, standing: Standing, policy: Policy | None) -> None:
        """Evict until everyone who waits will fit, once the servers have let go."""
        rolling = standing is Standing.ROLLING
        limit = eviction.rolling_area(self.capacity, charge * rolling) - self._wanted * rolling
        limit -= self._writing - min(self._writing, self._writing_kept)
        candidates = eviction.victims(self.shelves.values(), max(limit, 0), policy, standing)
        while self.used - self._going + self._wanted > self.size and (victim := next(candidates, None)):
            shelf, key, its_standing = victim
            shelf.displace(key, its_standing)

    def _take_lock(self) -> Descriptor:
        self.root.parent.mkdir(parents=True, exist_ok=True)
        self.root.mkdir(mode=0o700, exist_ok=True)  # the data may be private; servers get binds from further down
        (self.root / "datasets").mkdir(exist_ok=True)
        lock = Descriptor(os.open(self.root / "lock", os.O_RDONLY | os.O_CREAT, 0o600))
        try:
            fcntl.flock(lock.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StokerError(f"the cache directory {self.root.parent} is in use by another Stoker process") from None
        return lock
