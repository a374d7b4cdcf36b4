"""One connection between two workers. It carries one call at a time, so a block never waits behind another.

A frame is two 32-bit lengths, a MessagePack message and a body, which is received straight into its own buffer. An
empty frame says that the answer is being worked on: that tells a slow store from a frozen peer.
"""

import asyncio
import contextlib
import hmac
from collections.abc import Iterator
from struct import Struct
from typing import Any, NamedTuple, cast

import msgspec

from stoker.api.buffers import uncleared
from stoker.api.errors import PeerDown, Unavailable
from stoker.protocol.cache_files import BLOCK_SIZE
from stoker.protocol.channel import MAX_PACKET, Message

TICK_SECONDS = 0.5
SILENT_TICKS = 6
"""Without a whole frame for this long, the peer is given up. Ticks, so that a stall of our own is not blamed on it."""
_HEADER = Struct("!II")
_BEFORE_TRUST = 256


class Frame(NamedTuple):
    message: Message
    body: memoryview


class Wire(asyncio.BufferedProtocol):
    def __init__(self, decoder: "msgspec.msgpack.Decoder[Any]") -> None:
        self.trusted = False
        self.closed = False
        self._decoder = decoder
        self._header = memoryview(bytearray(_HEADER.size))
        self._buffer, self._filled = self._header, 0
        self._frame: Frame | None = None
        self._silent = 0
        self._event = asyncio.Event()
        self._drained = asyncio.Event()
        self._drained.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self._event.set()
        self._drained.set()

    def pause_writing(self) -> None:
        self._drained.clear()

    def resume_writing(self) -> None:
        self._drained.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled < len(self._buffer):
            return
        buffer, self._buffer, self._filled = self._buffer, self._header, 0
        head, body = _HEADER.unpack(self._header)
        if buffer is not self._header:
            try:
                self._frame = Frame(self._decoder.decode(buffer[:head]), buffer[head:])
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.close()
            self._event.set()
        elif self._frame or head + body > (MAX_PACKET + BLOCK_SIZE if self.trusted else _BEFORE_TRUST):
            self.close()
        elif head + body:
            self._buffer = memoryview(uncleared(head + body))
        elif self.trusted:
            self._silent = 0

    def send(self, message: Message, body: bytes | bytearray = b"") -> None:
        head = msgspec.msgpack.encode(message)
        if not self._transport.is_closing():
            self._transport.writelines((_HEADER.pack(len(head), len(body)) + head, body))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._say_working)
        try:
            yield
        finally:
            self._tick.cancel()

    def _say_working(self) -> None:
        if not self._transport.is_closing():
            self._transport.write(_HEADER.pack(0, 0))
            self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._say_working)

    async def drained(self) -> None:
        await self._drained.wait()

    async def receive(self, patience: float | None = None, silent_ticks: int = SILENT_TICKS) -> Frame:
        """`patience` is for a peer that says it is working."""
        loop, waited, self._silent = asyncio.get_running_loop(), 0.0, 0
        while not self._frame:
            if self.closed:
                raise PeerDown("it closed the connection")
            if self._silent >= silent_ticks:
                raise PeerDown(f"it sent nothing whole for {silent_ticks * TICK_SECONDS:g} s")
            if patience is not None and waited >= patience:
                raise Unavailable(f"a peer had no answer after {patience:g} s")
            self._event.clear()
            tick = loop.call_later(TICK_SECONDS, self._event.set)
            await self._event.wait()
            tick.cancel()
            self._silent, waited = self._silent + 1, waited + TICK_SECONDS
        frame, self._frame = self._frame, None
        return frame

    def close(self) -> None:
        self.closed = True
        self._transport.abort()


def proof(secret: str, side: str, callee: str, *nonces: bytes) -> bytes:
    """It names who was called, so that no other worker at a reused address can pass for that one."""
    return hmac.digest(secret.encode(), msgspec.msgpack.encode((side, callee, nonces)), "sha256")
