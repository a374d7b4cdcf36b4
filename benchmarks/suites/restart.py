"""Coming back with a million files in the cache: a new command, and a killed worker or server under a reader."""

import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from crc32c import crc32c

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection, tiny_objects
from benchmarks.machine import scratch_folder
from benchmarks.options import Options
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.stoker_mount import StokerMount, cache_size_for, mounted
from benchmarks.store.bucket import BUCKET
from benchmarks.store.process import slow_store
from benchmarks.usage import anonymous_bytes, peak_memory
from benchmarks.workers import wait_until
from stoker.api.quantities import MIB
from stoker.catalog.tree import Tree
from stoker.protocol import stamps
from stoker.protocol.cache_files import object_name

_TARGET = Target("at most", Figure(2, "s"))
_COLD = Collection("cold", 1000, 100)


def run(options: Options) -> Result:
    data, cold = tiny_objects(options.objects)["nested"], iter(range(_COLD.count))
    size = cache_size_for(5000 * data.count)
    with scratch_folder(size) as scratch, slow_store(data, _COLD, delay=options.delay) as store:
        flags = ["--cache-dir", str(scratch / "cache"), "--cache-size", str(size), "--no-preload"]

        def home(name: str) -> Path:
            (scratch / name).mkdir()
            return scratch / name

        with mounted(store, home("first"), f"s3://{BUCKET}", flags) as mount:
            _read(mount, data, data.count - 1)
            empty = time.monotonic() - mount.started
            wait_until(lambda: mount.status().sealed, "the listing")
        _fill(scratch / "cache", data)
        store.take_counts()
        with (
            mounted(store, home("again"), f"s3://{BUCKET}", flags) as mount,
            peak_memory(mount.pid, anonymous_bytes) as peak,
        ):
            _read(mount, data, data.count - 1)
            first_hit = time.monotonic() - mount.started
            if store.take_counts().gets:
                raise RunFailed("the first read was no hit")
            wait_until(lambda: mount.status().cached_files >= data.count, "the cache to be counted", 600)
            stalls = {role: [_stall(mount, role, cold) for _ in range(options.rounds)] for role in ("server", "worker")}
    rows = [Row("a new command: first hit", Figure(first_hit, "s"), Figure(empty, "s"), _TARGET)]
    for role, seconds in stalls.items():
        rows.append(Row(f"{role} killed: a miss, median", Figure(median(seconds), "s"), None, _TARGET))
        rows.append(Row(f"{role} killed: a miss, longest", Figure(max(seconds), "s"), None, _TARGET))
    rows.append(Row("peak anonymous memory", Figure(peak.total / MIB, "MiB")))
    method = (
        f"{data.count:,} files of 100 bytes are written straight into the cache. `stoker mount` is started on it, and "
        f"once it has counted them, its server and its worker are each killed {options.rounds} times."
    )
    return Result(name="restart", method=method, peer="An empty cache", rows=rows, notes=[])


def _read(mount: StokerMount, data: Collection, number: int) -> None:
    if not data.matches(key := data.key(number), (mount.path / key).read_bytes()):
        raise RunFailed(f"wrong bytes in {key}")


def _fill(cache: Path, data: Collection) -> None:
    (catalog,) = cache.glob("*/datasets/*/shared/snapshots/*.db")
    for file in Tree.open_sealed(catalog).walk(data.name):
        content = data.find(file.stored.key)
        assert content
        fd = os.open(f"{catalog.parents[1]}/{object_name(file.id)}", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(fd, body := b"".join(content.pieces(0, content.size)))
        stamps.stamp(fd, stamps.checksum([crc32c(body)]))
        os.close(fd)
    os.sync()


def _stall(mount: StokerMount, role: str, cold: Iterator[int]) -> float:
    pid, started = getattr(mount.status().pids, role), time.monotonic()
    os.kill(pid, signal.SIGKILL)
    _read(mount, _COLD, next(cold))
    return time.monotonic() - started
