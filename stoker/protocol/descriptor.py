"""A file descriptor that closes with its last reference."""

import os
from collections.abc import Callable


class Descriptor:
    """Descriptors here ride in messages, sit in caches and are read by threads: no one place could close them."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # bound early, to work at interpreter exit
        close(self.fd)
