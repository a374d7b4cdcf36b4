"""Credentials that can expire."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")

REUSE_FOR = 10.0
"""The SDKs refresh ahead of expiry when asked, but asking is too slow to do for every request."""
RENEW_AT_MOST_EVERY = 1.0


class Renewing(Generic[T]):
    def __init__(self, fetch: Callable[[bool], Awaitable[T | None]]) -> None:
        """`fetch(afresh)` gives None for anonymous access. With `afresh` it must not answer from a cache."""
        self._fetch = fetch
        self._value: T | None = None
        self._fresh_until = self._renewed_at = -math.inf
        self._lock = asyncio.Lock()

    @staticmethod
    def fixed(value: T | None) -> "Renewing[T]":
        async def fetch(afresh: bool) -> T | None:
            return value

        return Renewing(fetch)

    async def get(self) -> T | None:
        if time.monotonic() > self._fresh_until:
            async with self._lock:
                if time.monotonic() > self._fresh_until:
                    self._value = await self._fetch(False)
                    self._fresh_until = time.monotonic() + REUSE_FOR
        return self._value

    async def renew(self, refused: T | None) -> bool:
        """Whether there is now something other to try than what the store refused."""
        async with self._lock:
            if self._value == refused and time.monotonic() > self._renewed_at + RENEW_AT_MOST_EVERY:
                self._value = await self._fetch(True)
                self._renewed_at = time.monotonic()
        return self._value != refused
