"""Looking for damage in a tier, in the background. What is found is dropped, so that the next read fetches it again."""

import asyncio
import contextlib
import logging
import random
import threading
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from stoker.cache_worker.pacing import paced
from stoker.cache_worker.tiers import verifying
from stoker.cache_worker.tiers.shelf import Shelf
from stoker.cache_worker.tiers.tier import Tier
from stoker.protocol import stamps
from stoker.protocol.cache_files import SNAPSHOTS
from stoker.protocol.process import until_first

log = logging.getLogger(__name__)

PERIOD_SECONDS = 24 * 3600
_REST = 19
"""Times as long as the work took, so that reading everything takes a twentieth of one disk queue."""
_GLANCE_SECONDS = 5
_GLANCE_REST = 100
_LAST_PASS = "scrubbed"


class Scrub:
    def __init__(self, tier: Tier) -> None:
        self._tier = tier
        self._stopped = threading.Event()

    async def run(self) -> None:
        await self._tier.loaded.wait()
        try:
            await until_first(self._glance(), self._read())
        finally:
            self._stopped.set()

    async def _glance(self) -> None:
        """Stamps alone: files that something has changed or removed. A registered file is not looked at when opened."""
        while True:
            started = time.thread_time()
            for shelf in list(self._tier.shelves.values()):
                async for key in paced(_keys(shelf)):
                    if self._has(shelf):
                        shelf.holds(key)
            await asyncio.sleep(_GLANCE_SECONDS + min(_GLANCE_REST * (time.thread_time() - started), 600))

    async def _read(self) -> None:
        last_pass = self._tier.root / _LAST_PASS
        is_due = self._tier.past.unsynced_since is not None
        for shelf in list(self._tier.shelves.values()):
            await self._verify(shelf, shelf.suspects)
            shelf.suspects = []
        while True:
            with contextlib.suppress(OSError):
                await asyncio.sleep(0 if is_due else last_pass.stat().st_mtime + PERIOD_SECONDS - time.time())
            for shelf in list(self._tier.shelves.values()):
                await asyncio.to_thread(self._verify_catalogs, shelf)
                keys = _keys(shelf)
                start = random.randint(0, len(keys))  # or passes that restarts cut short would all miss the same end
                await self._verify(shelf, keys[start:] + keys[:start])
            is_due = False
            try:
                last_pass.touch()
            except OSError:
                await asyncio.sleep(PERIOD_SECONDS)

    async def _verify(self, shelf: Shelf, keys: Iterable[bytes]) -> None:
        for key in keys:
            if self._has(shelf) and not await asyncio.to_thread(shelf.is_intact, key, self._rest) and self._has(shelf):
                log.warning("dropping the damaged cache file %s/%s", shelf.directory, shelf.name(key))
                shelf.discard(key)

    def _verify_catalogs(self, shelf: Shelf) -> None:
        for path in map(str, Path(shelf.directory, SNAPSHOTS).glob("*.db")):
            with contextlib.suppress(OSError):
                if not verifying.is_intact(path, self._rest):
                    stamps.condemn(path)

    def _has(self, shelf: Shelf) -> bool:
        return self._tier.shelves.get(shelf.home.name) is shelf

    def _rest(self, worked: float) -> None:
        if self._stopped.wait(min(_REST * worked, 1)):
            raise InterruptedError


def _keys(shelf: Shelf) -> list[bytes]:
    return list(chain.from_iterable(shelf.queues))
