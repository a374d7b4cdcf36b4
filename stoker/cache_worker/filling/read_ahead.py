"""Which blocks of a large file to fetch before they are asked for.

The pattern is kept per file and not per handle, so the threads that share a mapping, or the ranks that load one model,
add up to one picture. A block that continues a run of recently read blocks doubles the window; any other block opens
none. That costs a sequential reader two round trips at the start, and a random reader nothing.
"""

import time

from stoker.protocol.cache_files import BLOCK_SIZE

MAX_WINDOW = 32
_RECENT_BLOCKS = 64
_FILES = 1024
_STREAM_SECONDS = 10


class ReadAhead:
    def __init__(self) -> None:
        self._runs: dict[bytes, dict[int, int]] = {}
        self._streams: dict[bytes, float] = {}

    def after(self, object_id: bytes, block: int, blocks: int, room: int | None) -> range:
        """The blocks to fetch now that `block` is being read.

        `room` is the space that all windows must share, if blocks that are fetched too early would be evicted unread.
        """
        runs = self._runs[object_id] = self._runs.pop(object_id, {})
        if len(self._runs) > _FILES:
            del self._runs[next(iter(self._runs))]
        run = runs[block] = runs.get(block - 1, 0) + 1
        if len(runs) > _RECENT_BLOCKS:
            del runs[next(iter(runs))]
        if run == 1:
            return range(0)
        window = min(MAX_WINDOW, 2 ** min(run, 8))
        if room is not None:
            window = min(window, room // BLOCK_SIZE // self._count_stream(object_id))
        return range(block + 1, min(block + 1 + window, blocks))

    def _count_stream(self, object_id: bytes) -> int:
        now = self._streams[object_id] = time.monotonic()
        self._streams = {key: seen for key, seen in self._streams.items() if now - seen < _STREAM_SECONDS}
        return len(self._streams)
