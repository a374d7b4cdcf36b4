"""What becomes of a mount's callers while it has no server: they wait, and past a deadline their calls fail.

The mount itself stays, so it works again as soon as a server comes.
"""

import asyncio
import contextlib
import errno
import functools
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from stoker.api.errors import Unavailable
from stoker.fuse_sidecar import kernel, replay
from stoker.fuse_sidecar.kernel import IN_HEADER, OUT_HEADER, Op
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.keeper_messages import Connection
from stoker.protocol.process import spawn
from stoker.protocol.quarantine import Quarantine

STEADY_SECONDS = 5
"""A server that dies sooner has not ended the absence: the next may die of the same request."""
_LOOK_SECONDS = 0.1
_BURST = 1000


class HeldMount(NamedTuple):
    device: Descriptor
    state: Descriptor
    connection: Connection


class Absence:
    def __init__(self, deadline: float, quarantine: Quarantine, unattended: Callable[[], HeldMount | None]) -> None:
        """`unattended` gives the mount, unless a server may be reading its requests."""
        self.deadline = deadline
        self._quarantine, self._unattended = quarantine, unattended
        self._since = time.monotonic()
        self._served_since: float | None = None
        self._gave_up = False
        self._task: asyncio.Task[None] | None = None

    @property
    def seconds(self) -> float:
        return 0 if self._served_since else time.monotonic() - self._since

    @property
    def is_overdue(self) -> bool:
        return not self._served_since and (self._gave_up or self.seconds > self.deadline)

    def begin(self) -> None:
        if self._served_since and time.monotonic() - self._served_since > min(STEADY_SECONDS, self.deadline):
            self._since, self._gave_up = time.monotonic(), False
        self._served_since = None
        if (mount := self._unattended()) and mount.connection.resend:
            # What the dead server had read goes back to the kernel's queue, where its caller can be killed.
            self._quarantine.submit(lambda: kernel.resend(mount.device.fd))
        self._task = self._task or spawn(self._fail_when_overdue())

    def end(self) -> None:
        self._served_since = self._served_since or time.monotonic()
        self.close()

    def give_up(self) -> None:
        self._gave_up = True

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    async def _fail_when_overdue(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if self.is_overdue and (mount := self._unattended()):
                with contextlib.suppress(OSError, Unavailable):  # it ends when there are no more, or it is unmounted
                    await self._quarantine.run(functools.partial(_fail_calls, mount))


def _fail_calls(mount: HeldMount) -> None:
    def fail(unique: int) -> None:
        kernel.send(device, OUT_HEADER.pack(OUT_HEADER.size, -errno.EIO, unique))

    device = mount.device.fd
    os.set_blocking(device, False)
    for _, unique in replay.unanswered(mount.state.fd, device) if mount.connection.replay else ():
        fail(unique)
    for _ in range(_BURST):
        _, opcode, unique, _ = IN_HEADER.unpack_from(os.read(device, kernel.MAX_READ + kernel.REQUEST_ROOM))
        if opcode not in (Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT):
            fail(unique)
