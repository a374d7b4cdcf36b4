"""The requests whose handlers wait, and when one is given up.

The kernel announces every signal that reaches a caller, and most programs do not expect EINTR from a file: failing a
read for a SIGCHLD would end the job. So a request is given up only when it is slow and its caller has been told to
stop, which the keeper can see. The announcement counts only where it cannot.
"""

import asyncio
import errno
import random
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from stoker.api.errors import Refusal, Unavailable
from stoker.fuse_sidecar.keeper_link import KeeperLink
from stoker.fuse_sidecar.kernel import Op
from stoker.fuse_sidecar.meter import Meter
from stoker.protocol.keeper_messages import MAX_CALLERS
from stoker.protocol.process import spawn
from stoker.protocol.stopwatch import Stopwatch

SLOW_SECONDS = 1
_LOOK_SECONDS = 0.25

Waiting = Coroutine[Any, Any, None]


@dataclass(slots=True)
class Wait:
    handler: Waiting
    opcode: int
    thread: int
    only_reads: bool
    """Others are never given up, as their caller could not tell what had been done."""
    since: float
    task: asyncio.Task[None] | None = None
    interrupted: bool = False
    stopwatch: Stopwatch | None = None


class Waits:
    def __init__(
        self, keeper: KeeperLink, meter: Meter, ended: Callable[[int, int, BaseException | None], None]
    ) -> None:
        """`ended` gets a request's `unique` and opcode, and the failure to answer with if its handler has not."""
        self._keeper, self._meter, self._ended = keeper, meter, ended
        self._waits: dict[int, Wait] = {}
        self._watch: asyncio.Task[None] | None = None

    def __contains__(self, unique: int) -> bool:
        return unique in self._waits

    def add(self, unique: int, wait: Wait, awaited: "asyncio.Future[Any] | None") -> None:
        """Give the rest of a handler that has begun to wait to a task, as Python 3.12's eager tasks do."""

        def finished(task: asyncio.Task[None]) -> None:
            failure = None if task.cancelled() else task.exception()
            if self._take(unique):
                self._ended(unique, wait.opcode, failure)

        def resume(_: object = None) -> None:
            if unique in self._waits:
                wait.task = asyncio.get_running_loop().create_task(wait.handler)
                wait.task.add_done_callback(finished)
            elif awaited and not awaited.cancelled():
                awaited.exception()  # seen

        self._waits[unique], wait.stopwatch = wait, self._meter.wait(Op(wait.opcode).name, wait.thread)
        self._watch = self._watch or spawn(self._look_after())
        if awaited is None:
            resume()
        else:
            awaited._asyncio_future_blocking = False
            awaited.add_done_callback(resume)

    def interrupt(self, unique: int) -> None:
        if wait := self._waits.get(unique):
            wait.interrupted = True

    async def _look_after(self) -> None:
        while self._waits:
            await asyncio.sleep(_LOOK_SECONDS)
            now = time.monotonic()
            slow = {
                key: each for key, each in self._waits.items() if each.only_reads and now - each.since > SLOW_SECONDS
            }
            threads = list({each.thread for each in slow.values() if each.thread})
            asked = random.sample(threads, min(len(threads), MAX_CALLERS))
            stopping = await self._keeper.stopping(asked) if asked else {}
            for unique, wait in slow.items():
                if stopping.get(wait.thread, wait.interrupted):
                    self._give_up(unique, Refusal(errno.EINTR))
                elif now - wait.since > self._keeper.deadline:
                    self._give_up(unique, Unavailable(f"no answer within {self._keeper.deadline:g} s"))
        self._watch = None

    def _take(self, unique: int) -> Wait | None:
        if (wait := self._waits.pop(unique, None)) and wait.stopwatch:
            wait.stopwatch.end()
        return wait

    def _give_up(self, unique: int, why: Exception) -> None:
        if wait := self._take(unique):
            if wait.task:
                wait.task.cancel()
            else:
                wait.handler.close()
            self._ended(unique, wait.opcode, why)
