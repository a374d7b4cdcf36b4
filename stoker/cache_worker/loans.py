"""The blocks that one server has been given in memory.

They are charged to the worker, and a server could keep them for ever. So each is emptied after a while, or sooner if
there are too many. A server that still wants one finds it short, and asks again.
"""

import os
import time
from collections import deque

from stoker.api.quantities import MIB
from stoker.protocol.descriptor import Descriptor

MAX_BYTES = 128 * MIB
_MAX_FILES = 512
_SECONDS = 10


class Loans:
    def __init__(self) -> None:
        self._lent: deque[tuple[Descriptor, int, float]] = deque()
        self._bytes = 0

    def lend(self, file: Descriptor, size: int) -> Descriptor:
        """Nobody else may have the file."""
        self._lent.append((file, size, time.monotonic()))
        self._bytes += size
        while self._bytes > MAX_BYTES or len(self._lent) > _MAX_FILES:
            self._take_back()
        return file

    def tidy(self, seconds: float = _SECONDS) -> None:
        while self._lent and time.monotonic() - self._lent[0][2] >= seconds:
            self._take_back()

    def _take_back(self) -> None:
        file, size, _ = self._lent.popleft()
        self._bytes -= size
        os.ftruncate(file.fd, 0)
