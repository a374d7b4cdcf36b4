"""Retrying temporary failures."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from stoker.api.errors import Unavailable

T = TypeVar("T")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 4.0


async def retry(attempt: Callable[[], Awaitable[T]], patience: float) -> T:
    """Repeat `attempt` while it raises Unavailable, starting none later than `patience` seconds from now."""
    deadline = time.monotonic() + patience
    pause = FIRST_PAUSE
    while True:
        try:
            return await attempt()
        except Unavailable:
            left = deadline - time.monotonic()
            if left <= 0:
                raise
        # Jitter keeps readers that were throttled together from coming back together.
        await asyncio.sleep(min(left, random.uniform(pause / 2, pause)))
        pause = min(pause * 2, LONGEST_PAUSE)
