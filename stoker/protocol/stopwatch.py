"""The time during which at least one of several calls was waiting."""

import time
from dataclasses import dataclass


@dataclass(slots=True)
class Stopwatch:
    calls: int = 0
    since: float = 0
    seconds: float = 0

    def begin(self) -> None:
        self.since = self.since if self.calls else time.monotonic()
        self.calls += 1

    def end(self) -> None:
        self.calls -= 1
        if not self.calls:
            self.seconds += time.monotonic() - self.since

    def take(self) -> float:
        """The seconds since the last call."""
        now = time.monotonic()
        seconds, self.seconds, self.since = self.seconds + (now - self.since) * bool(self.calls), 0, now
        return seconds
