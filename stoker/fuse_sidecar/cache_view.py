"""The server's read-only view of its Dataset's cache directories."""

import os
from pathlib import Path

from stoker.protocol.control_dir import cache_dir
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.stamps import looks_whole


class CacheFile(Descriptor):
    __slots__ = ("directory",)
    directory: int


class CacheView:
    def __init__(self, control_dir: Path) -> None:
        self._control_dir = control_dir
        self.directories: list[str] = []
        self.rescan()

    def rescan(self) -> None:
        self.directories = []
        while os.path.lexists(directory := cache_dir(self._control_dir, len(self.directories))):
            self.directories.append(os.path.realpath(directory))

    def open(self, name: str, size: int) -> CacheFile | None:
        """A cache file, if it is there with its size and its stamp: the kernel would believe anything."""
        for index in range(len(self.directories)):
            if (file := self.open_in(index, name)) and looks_whole(os.fstat(file.fd), size):
                return file
        return None

    def open_in(self, index: int, name: str) -> CacheFile | None:
        try:
            file = CacheFile(os.open(f"{self.directories[index]}/{name}", os.O_RDONLY))
        except (OSError, IndexError):  # absent or unreadable, the way on is the same: ask the worker
            return None
        file.directory = index
        return file
