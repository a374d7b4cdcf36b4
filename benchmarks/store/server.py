"""The store's process: as little HTTP as clients need, so that the store is not what a benchmark measures.

It reads its `Settings` as one line of JSON, prints its port, and serves on loopback until standard input closes.
"""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

import msgspec
import uvloop

from benchmarks.generated import Collection, ring
from benchmarks.store.bucket import Bucket
from benchmarks.store.s3 import OK, Answer, Request, answer

COUNTS_ROUTE = "/_counts"
"""A POST here is answered at once with the `Counts` since the last one. No bucket can have this name."""
_MAX_HEAD_BYTES = 64 * 1024
_TIMER_STEP = 0.001  # uvloop rounds a shorter wait to none, and would spin


class Settings(msgspec.Struct):
    collections: list[Collection]
    delay: float


class Counts(msgspec.Struct):
    gets: int = 0
    heads: int = 0
    listings: int = 0
    others: int = 0
    bytes_sent: int = 0
    """In the bodies of answers to `gets`."""
    cpu_seconds: float = 0.0

    @property
    def requests(self) -> int:
        return self.gets + self.heads + self.listings + self.others


class _Meter:
    def __init__(self) -> None:
        self._counts, self._cpu_before = Counts(), time.process_time()

    def count(self, request: Request, reply: Answer) -> None:
        if reply.is_listing:
            self._counts.listings += 1
        elif request.method == "HEAD":
            self._counts.heads += 1
        elif request.method == "GET":
            self._counts.gets += 1
            self._counts.bytes_sent += sum(map(len, reply.body))
        else:
            self._counts.others += 1

    def take(self) -> Counts:
        counts, cpu = self._counts, time.process_time()
        counts.cpu_seconds = cpu - self._cpu_before
        self._counts, self._cpu_before = Counts(), cpu
        return counts


class _DelayLine:
    """Makes calls a fixed time late. One timer serves them all, as a timer for each costs more than the answer does."""

    def __init__(self, delay: float) -> None:
        self._delay, self._loop = delay, asyncio.get_running_loop()
        self._waiting: deque[tuple[float, Callable[[], None]]] = deque()

    def add(self, call: Callable[[], None]) -> None:
        if not self._waiting:
            self._loop.call_later(self._delay, self._release)
        self._waiting.append((time.monotonic() + self._delay, call))

    def _release(self) -> None:
        while self._waiting and self._waiting[0][0] <= time.monotonic():
            self._waiting.popleft()[1]()
        if self._waiting:
            self._loop.call_later(max(_TIMER_STEP, self._waiting[0][0] - time.monotonic()), self._release)


class _Connection(asyncio.Protocol):
    _transport: asyncio.Transport

    def __init__(self, bucket: Bucket, delay: _DelayLine, meter: _Meter) -> None:
        self._bucket, self._delay, self._meter = bucket, delay, meter
        self._unread = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        *heads, self._unread = (self._unread + data).split(b"\r\n\r\n")
        for head in heads:
            self._receive(head.decode("latin-1"))
        if len(self._unread) > _MAX_HEAD_BYTES:
            self._transport.close()

    def _receive(self, head: str) -> None:
        method, _, rest = head.partition(" ")
        lowered = head.lower()
        request = Request(method, rest.partition(" ")[0], _header(lowered, "range"), _header(lowered, "if-match"))
        # Request bodies are never parsed, so nothing may follow a method that can have one.
        close = method not in ("GET", "HEAD") or _header(lowered, "connection") == "close"
        if method == "POST" and request.target == COUNTS_ROUTE:
            self._send(request, Answer(OK, body=[msgspec.json.encode(self._meter.take())]), close)
            return
        reply = answer(self._bucket, request)
        self._meter.count(request, reply)
        self._delay.add(partial(self._send, request, reply, close))

    def _send(self, request: Request, reply: Answer, close: bool) -> None:
        if self._transport.is_closing():
            return
        headers = reply.headers + ("Connection: close\r\n" if close else "")
        length = sum(map(len, reply.body))
        head = f"HTTP/1.1 {reply.status}\r\n{headers}Content-Length: {length}\r\n\r\n"
        # uvloop queues views without copying them, so even an object of many GiB needs no flow control.
        self._transport.writelines([head.encode(), *(() if request.method == "HEAD" else reply.body)])
        if close:
            self._transport.close()


def _header(lowered_head: str, name: str) -> str:
    return lowered_head.partition(f"\r\n{name}:")[2].partition("\r\n")[0].strip()


async def _serve(settings: Settings) -> None:
    ring()
    connect = partial(_Connection, Bucket(settings.collections), _DelayLine(settings.delay), _Meter())
    server = await asyncio.get_running_loop().create_server(connect, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(msgspec.json.decode(sys.stdin.readline(), type=Settings)))
