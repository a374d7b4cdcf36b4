"""GETs whose answer has a known length, for filling the cache.

aiohttp costs more processor time for each request than all the rest of fetching a small file, and copies a large body
twice. Here the kernel writes the body straight into its buffer. Only the plain case is spoken: a direct connection and
an answer with a Content-Length. For anything else the caller is told to use the full client, for a while.
"""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

from yarl import URL

from stoker.api.buffers import uncleared
from stoker.api.errors import Unavailable

_HEAD = 16 * 1024
"""The longest head, and the longest error document."""
_IDLE_SECONDS = 15
_ASIDE_SECONDS = 60
_LOOK_SECONDS = 0.25


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    """With names in lower case."""
    body: bytearray


class _Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.reply: asyncio.Future[Reply | None] | None = None
        self.heard = time.monotonic()
        self.is_reusable = True
        self._head = memoryview(bytearray(_HEAD))
        self._target, self._filled, self._length = self._head, 0, 0
        self._begun: Reply | None = None

    def send(self, request: bytes, length: int) -> "asyncio.Future[Reply | None]":
        self.reply, self._length, self.heard = asyncio.get_running_loop().create_future(), length, time.monotonic()
        self.transport.write(request)
        return self.reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.fail("the connection to {} broke")

    def fail(self, why: str) -> None:
        self.is_reusable = False
        self.transport.abort()
        if self.reply and not self.reply.done():
            self.reply.set_exception(ConnectionError(why))

    def get_buffer(self, _: int) -> memoryview:
        return self._target[self._filled :]

    def buffer_updated(self, count: int) -> None:
        self._filled, self.heard = self._filled + count, time.monotonic()
        if not self.reply or self.reply.done():
            self._filled = 0
            self.fail("")
        elif not self._begun:
            self._read_head()
        if self._begun and self._filled == len(self._target):
            self._finish(self._begun)

    def _read_head(self) -> None:
        head, found, early = bytes(self._head[: self._filled]).partition(b"\r\n\r\n")
        if not found:
            return self._finish(None) if self._filled == _HEAD else None
        first, *lines = head.decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        status, size = first[9:12], headers.get("content-length", "")
        if not (first.startswith("HTTP/1.1 ") and (status + size).isdecimal() and 0 < len(size) < 20):
            return self._finish(None)
        is_expected = int(size) == self._length if status.startswith("2") else status >= "3" and int(size) <= _HEAD
        if not is_expected or "transfer-encoding" in headers or len(early) > int(size):
            return self._finish(None)
        self.is_reusable = "close" not in headers.get("connection", "").lower()
        self._begun = Reply(int(status), headers, uncleared(int(size)))
        self._target, self._filled = memoryview(self._begun.body), len(early)
        self._target[: len(early)] = early
        return None

    def _finish(self, reply: Reply | None) -> None:
        assert self.reply
        self.reply.set_result(reply)
        self.reply, self._begun, self._target, self._filled = None, None, self._head, 0
        if not reply or not self.is_reusable:
            self.fail("")


class BlockClient:
    """Of one origin."""

    def __init__(
        self,
        origin: URL,
        tls: ssl.SSLContext | None,
        new_socket: Callable[[Any], socket.socket],
        connect_seconds: float,
        silence_seconds: float,
    ) -> None:
        self._origin, self._host, self._tls, self._new_socket = origin, origin.host_port_subcomponent, tls, new_socket
        self._connect_seconds, self._silence_seconds = connect_seconds, silence_seconds
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()
        self._looking: asyncio.TimerHandle | None = None
        self._aside_until = 0.0

    async def get(self, target: str, headers: Mapping[str, str], length: int) -> Reply | None:
        """None if the full client must ask. `length` is that of the body, if the request succeeds."""
        lines = "".join([f"{name}: {value}\r\n" for name, value in {"host": self._host, **headers}.items()])
        is_plain = lines.isascii() and lines.count("\n") == lines.count("\r") == len(headers.keys() | {"host"})
        if not is_plain or time.monotonic() < self._aside_until:
            return None
        while self._idle and not self._idle[-1].is_reusable:
            self._idle.pop()
        reply = None
        if connection := self._idle.pop() if self._idle else await self._connect():
            request = f"GET {target} HTTP/1.1\r\n{lines}accept-encoding: identity\r\nuser-agent: stoker\r\n\r\n"
            self._busy.add(connection)
            self._looking = self._looking or asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)
            try:
                reply = await connection.send(request.encode(), length)
            except ConnectionError as error:
                raise Unavailable(str(error).format(self._host)) from None
            finally:
                self._busy.discard(connection)
                self._idle.append(connection) if reply else connection.fail("")
        if not reply:
            self._aside_until = time.monotonic() + _ASIDE_SECONDS
        return reply

    def close(self) -> None:
        for connection in (*self._idle, *self._busy):
            connection.fail("the connection to {} was closed")

    async def _connect(self) -> _Connection | None:
        """The full client tries further addresses, and puts a failure into words."""
        loop, host, sock = asyncio.get_running_loop(), self._origin.raw_host, None
        try:
            async with asyncio.timeout(self._connect_seconds):
                address = (await loop.getaddrinfo(host, self._origin.port, type=socket.SOCK_STREAM))[0]
                (sock := self._new_socket(address)).setblocking(False)
                await loop.sock_connect(sock, address[4])
                made = loop.create_connection(
                    _Connection, sock=sock, ssl=self._tls, server_hostname=host if self._tls else None
                )
                sock = None
                return (await made)[1]
        except OSError:
            return None
        finally:
            if sock:
                sock.close()

    def _look(self) -> None:
        """One timer for all, as one for each request would cost a tenth of it."""
        now = time.monotonic()
        for connections, seconds in ((self._busy, self._silence_seconds), (self._idle, _IDLE_SECONDS)):
            for connection in [each for each in connections if now - each.heard > seconds]:
                connection.fail("{} stopped answering")
        self._idle = [each for each in self._idle if each.is_reusable]
        self._looking = (
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look) if self._busy or self._idle else None
        )
