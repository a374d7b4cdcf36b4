"""Cache files that have been evicted, and whose space has not come back yet.

An unlinked file takes its space until its last reader, mapping and passthrough registration are gone. The kernel grants
a write lease exactly when nobody else has the file open, so this needs no word from the servers, who are not trusted.
"""

import contextlib
import fcntl
import os
import signal
import time
from typing import NamedTuple

from stoker.protocol.descriptor import Descriptor

GRACE_SECONDS = 0.25
"""Servers let go within this time. A file that is held longer is open, and may stay so."""


class _Held(NamedTuple):
    file: Descriptor
    charge: int
    since: float


class Unlinked:
    def __init__(self) -> None:
        self._leaving: list[_Held] = []
        self._stuck: list[_Held] = []
        self._unremoved: dict[str, tuple[int, int]] = {}
        """By path, the inode and the charge."""
        self.leaving = self.stuck = self.unremoved = 0

    def unlink(self, path: str, charge: int) -> None:
        try:
            file = Descriptor(os.open(path, os.O_RDONLY))
        except OSError:
            file = None
        try:
            os.unlink(path)
        except OSError:  # gone already, or the disk is read-only
            if file:
                self.unremoved += charge - self._unremoved.get(path, (0, 0))[1]
                self._unremoved[path] = os.fstat(file.fd).st_ino, charge
            return
        if file and (held := _still_held([_Held(file, charge, time.monotonic())])):
            self._leaving += held
            self.leaving += charge

    def check(self, stuck_too: bool = False) -> None:
        for path, (inode, charge) in list(self._unremoved.items()) if stuck_too else ():
            self.unremoved -= self._unremoved.pop(path)[1]
            with contextlib.suppress(OSError):
                if os.stat(path).st_ino == inode:
                    self.unlink(path, charge)
        held, now = _still_held(self._leaving), time.monotonic()
        self._leaving = [each for each in held if now - each.since < GRACE_SECONDS]
        self._stuck = _still_held(self._stuck) if stuck_too else self._stuck
        self._stuck += [each for each in held if now - each.since >= GRACE_SECONDS]
        self.leaving = sum(each.charge for each in self._leaving)
        self.stuck = sum(each.charge for each in self._stuck)


def _still_held(files: list[_Held]) -> list[_Held]:
    held = []
    for each in files:
        try:
            fcntl.fcntl(each.file.fd, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's default signal would kill us
            fcntl.fcntl(each.file.fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            fcntl.fcntl(each.file.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        except BlockingIOError:
            held.append(each)
        except OSError:
            pass  # a file system without leases cannot tell
    return held
