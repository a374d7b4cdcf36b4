"""What every process logs, and how much."""

import logging
import os
from dataclasses import dataclass

from stoker.api.errors import BadInput

BURST, PERIOD_SECONDS = 20, 10


@dataclass
class _Count:
    since: float
    lines: int = 0


class RateLimit(logging.Filter):
    """By the place in the code, so that whoever can cause a line cannot fill a node's disk or drown the others."""

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[tuple[str, int], _Count] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        place = record.pathname, record.lineno
        count = self._counts.setdefault(place, _Count(record.created))
        if not 0 <= record.created - count.since < PERIOD_SECONDS:
            if count.lines > BURST:
                record.msg, record.args = f"{record.getMessage()} ({count.lines - BURST} like it were left out)", ()
            count = self._counts[place] = _Count(record.created)
        count.lines += 1
        return count.lines <= BURST


def start_logging(role: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(RateLimit())
    logging.basicConfig(format=f"%(asctime)s {role} %(levelname)s %(message)s", handlers=[handler])
    name = os.environ.get("STOKER_LOG", "warning")
    if (level := logging.getLevelNamesMapping().get(name.strip().upper())) is None:
        raise BadInput(f"STOKER_LOG is {name!r}: use debug, info, warning or error")
    logging.getLogger("stoker").setLevel(level)  # ours alone, as the SDKs log credentials at debug level
