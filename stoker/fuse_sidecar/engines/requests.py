"""Takes the kernel's requests and sends the replies, for the direct engine.

One thread reads requests and runs each handler right away. Only a handler that has to wait becomes a task, so a hit
costs one read, one write and a few table look-ups.
"""

import asyncio
import errno
import os
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from stoker.api.errors import Refusal
from stoker.fuse_sidecar import kernel
from stoker.fuse_sidecar.filesystem import errno_for
from stoker.fuse_sidecar.kernel import IN_HEADER, OUT_HEADER, Op

BODY = IN_HEADER.size
_BURST = 256
"""Requests taken in a row before the worker's replies get their turn."""

Waiting = Coroutine[Any, Any, None]


class Requests:
    def __init__(self, device: int, writable: bool) -> None:
        self._device = device
        # Touched and then reused: being killed while the kernel faults a buffer in would lose the request for good.
        self._request = bytearray(b"\1") * (kernel.max_write(writable) + kernel.REQUEST_ROOM)
        self._waiting: set[asyncio.Task[None]] = set()
        self.unmounted = asyncio.Event()
        # A handler must read what it needs of the request before it first waits.
        self._handlers: dict[int, Callable[[int, int], Waiting | None]] = {
            Op.IOCTL: lambda unique, _: self._fail(unique, errno.ENOTTY),
            Op.LISTXATTR: lambda unique, _: self._reply_xattr(unique, self._xattr_room(), b""),
            Op.DESTROY: lambda unique, _: self._reply(unique),
            Op.INTERRUPT: lambda *_: None,
        }

    async def serve(self, resend: bool) -> None:
        loop = asyncio.get_running_loop()
        os.set_blocking(self._device, False)
        if resend:
            kernel.resend(self._device)
        loop.add_reader(self._device, self.take_requests)
        try:
            await self.unmounted.wait()
        finally:
            loop.remove_reader(self._device)

    def take_requests(self) -> None:
        buffers = [self._request]
        for _ in range(_BURST):
            try:
                if not os.readv(self._device, buffers):
                    return self.unmounted.set()
            except (BlockingIOError, FileNotFoundError):
                return None
            except OSError as error:
                if error.errno not in (errno.ENODEV, errno.ECONNABORTED):
                    raise
                return self.unmounted.set()
            _, opcode, unique, node_id = IN_HEADER.unpack_from(self._request)
            try:
                handler = self._handlers.get(opcode)
                if handler is None:
                    self._fail(unique, errno.ENOSYS)
                elif running := handler(unique, node_id):
                    self._carry_on(running, running.send(None), opcode, unique)
            except StopIteration:
                pass
            except Exception as error:
                self._fail(unique, errno_for(error, Op(opcode).name))
        return None

    def _carry_on(self, running: Waiting, awaited: "asyncio.Future[Any] | None", opcode: int, unique: int) -> None:
        """Give the rest of a handler that has begun to wait to a task, as Python 3.12's eager tasks do."""

        def finished(task: asyncio.Task[None]) -> None:
            self._waiting.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._fail(unique, errno_for(error, Op(opcode).name))

        def resume(_: object = None) -> None:
            task = asyncio.get_running_loop().create_task(running)
            self._waiting.add(task)
            task.add_done_callback(finished)

        if awaited is None:
            resume()
        else:
            awaited._asyncio_future_blocking = False
            awaited.add_done_callback(resume)

    def _send(self, *parts: bytes | bytearray) -> None:
        try:
            os.writev(self._device, parts)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):  # nobody waits for the answer any more
                raise

    def _reply(self, unique: int, body: bytes | bytearray = b"") -> None:
        self._send(OUT_HEADER.pack(OUT_HEADER.size + len(body), 0, unique), body)

    def _fail(self, unique: int, number: int) -> None:
        self._send(OUT_HEADER.pack(OUT_HEADER.size, -number, unique))

    def _name(self, start: int) -> bytes:
        return bytes(self._request[start : self._request.index(0, start)])

    def _forgotten(self) -> Iterator[tuple[int, int]]:
        (count,) = kernel.U32.unpack_from(self._request, BODY)
        return kernel.FORGET_ONE.iter_unpack(self._request[BODY + 8 : BODY + 8 + 16 * count])

    def _xattr_room(self) -> int:
        return int(kernel.XATTR.unpack_from(self._request, BODY)[0])

    def _reply_xattr(self, unique: int, room: int, value: bytes) -> None:
        if room and len(value) > room:
            raise Refusal(errno.ERANGE)
        self._reply(unique, value if room else kernel.XATTR.pack(len(value)))
