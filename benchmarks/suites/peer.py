"""A large file that another node has, read through a mount, against a plain HTTP download."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection
from benchmarks.options import Options
from benchmarks.passes import problem_with
from benchmarks.programs import output_of
from benchmarks.readers import read_sequentially
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.stoker_mount import cache_size_for
from benchmarks.workers import workers
from stoker.api.quantities import MIB, format_size

_TIMEOUT = 600


def run(options: Options) -> Result:
    rounds = [_round(options) for _ in range(options.rounds)]
    stoker, saved, discarded = (Figure(median(rates), "MiB/s") for rates in zip(*rounds, strict=True))
    rows = [
        Row("beside a download into a file", stoker, saved, Target("at least", Figure(0.5, "x"))),
        Row("beside a download that is discarded", stoker, discarded),
    ]
    method = (
        f"One reader on a client node reads a file of {format_size(options.peer_size)} that another worker has cached, "
        "over loopback. Stoker also checksums it and writes it to the client's cache, so the target is judged against "
        f"the download into a file on the same disk. Medians of {options.rounds} rounds, each with new workers."
    )
    return Result(name="peer", method=method, peer="HTTP with sendfile", rows=rows, notes=[])


def _round(options: Options) -> tuple[float, float, float]:
    data, size = Collection("model", 1, options.peer_size), cache_size_for(options.peer_size)
    with workers(data, options, 4 * size) as cache:
        owner, client = cache.start([size], [size])
        data.write(cache.scratch)
        local, remote = cache.scratch / data.key(0), client.path / data.key(0)
        read_sequentially([str(owner.path / data.key(0))])
        cache.store.take_counts()

        def rate(transfer: Callable[[], int]) -> float:
            output_of(["sync", "--file-system", str(cache.scratch)], timeout=_TIMEOUT)  # the last one's writes
            started = time.monotonic()
            if (moved := transfer()) != options.peer_size:
                raise RunFailed(f"a transfer ended after {moved} of {options.peer_size} bytes")
            return moved / MIB / (time.monotonic() - started)

        discarded = rate(lambda: _download(local, None))
        saved = rate(lambda: _download(local, cache.scratch / "download"))
        stoker = rate(lambda: read_sequentially([str(remote)]))
        if cache.store.take_counts().gets:
            raise RunFailed("the store was asked, so this is not the rate from a peer")
        if problem := problem_with(remote, data.content(0)):
            raise RunFailed(problem)
        return stoker, saved, discarded


def _download(source: Path, target: Path | None) -> int:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(HTTPConnection("127.0.0.1", listener.getsockname()[1], timeout=_TIMEOUT)) as connection,
        target.open("wb") if target else nullcontext() as file,
    ):
        threading.Thread(target=_serve_once, args=(listener, source), daemon=True).start()
        connection.request("GET", "/")
        response, buffer, total = connection.getresponse(), memoryview(bytearray(MIB)), 0
        while count := response.readinto(buffer):
            total += file.write(buffer[:count]) if file else count
        return total


def _serve_once(listener: socket.socket, source: Path) -> None:
    with listener.accept()[0] as connection, source.open("rb") as file:
        connection.recv(4096)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % source.stat().st_size)
        connection.sendfile(file)
