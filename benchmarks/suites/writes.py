"""A checkpoint and many small files written to a real MinIO, beside rclone and s3fs-fuse."""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.machine import scratch_folder
from benchmarks.minio import BUCKET, MinIO, minio
from benchmarks.options import Options
from benchmarks.other_mounts import other_mount
from benchmarks.programs import output_of, program
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.stoker_mount import StokerMount, cache_size_for, mounted
from benchmarks.usage import peak_memory
from stoker.api.quantities import MIB, format_size

_PIECE = 16 * MIB
_SMALL = 100_000


def run(options: Options) -> Result:
    program("s3fs")
    _piece()
    with scratch_folder(5 * options.model_size) as scratch, minio(scratch) as store:
        rounds = [_round(options, store, scratch) for _ in range(options.rounds)]
    through, copied, back, synced, memory, ours, theirs = map(median, zip(*rounds, strict=True))
    rows = [
        Row("a checkpoint, written and closed", Figure(through, "s"), Figure(copied, "s")),
        Row(
            "of a local write and `rclone copy`", Figure(through / copied, "x"), None, Target("at most", Figure(1, "x"))
        ),
        Row("peak summed PSS meanwhile", Figure(memory / MIB, "MiB"), None, Target("under", Figure(300, "MiB"))),
        Row("the same with write-back", Figure(back, "s"), Figure(synced, "s")),
        Row("of a local write and fsync", Figure(back / synced, "x"), None, Target("at most", Figure(2.5, "x"))),
        Row("small files", Figure(ours, "files/s"), Figure(theirs, "files/s"), Target("at least", Figure(1, "x"))),
    ]
    method = (
        f"One writer, with MinIO on loopback and the same disk. The checkpoint has {format_size(options.model_size)}, "
        f"in writes of {format_size(_PIECE)}; the {options.written_files:,} small files have 100 kB each. "
        f"Medians of {options.rounds} rounds, each with new mounts."
    )
    return Result(name="writes", method=method, peer="Local disk and rclone; s3fs-fuse", rows=rows, notes=[])


def _round(options: Options, store: MinIO, scratch: Path) -> tuple[float, ...]:
    size, local, remote = options.model_size, scratch / "checkpoint", f"store:{BUCKET}"

    def timed(work: Callable[[], object]) -> float:
        output_of(["sync", "--file-system", str(scratch)], timeout=900)  # the last one's writes
        started = time.monotonic()
        work()
        return time.monotonic() - started

    def write_and_copy() -> None:
        _write(local, size)
        store.rclone("copy", str(local), remote)

    def verify() -> None:
        store.rclone("check", "--download", "--one-way", str(local), remote)
        store.rclone("delete", remote)

    synced = timed(lambda: _write(local, size, sync=True))
    local.unlink()
    copied = timed(write_and_copy)
    store.rclone("delete", remote)
    with _stoker(options, store) as mount, peak_memory(mount.pid) as memory:
        through = timed(lambda: _write(mount.path / local.name, size))
        ours = options.written_files / timed(lambda: _write_small(mount.path / "ours", options.written_files))
    verify()
    with _stoker(options, store, "--write-back") as mount:
        back = timed(lambda: _write(mount.path / local.name, size))
        with (mount.path / local.name).open("rb") as file:
            os.fsync(file.fileno())
    verify()
    local.unlink()
    with _s3fs(store) as folder:
        theirs = options.written_files / timed(lambda: _write_small(folder / "theirs", options.written_files))
    return through, copied, back, synced, memory.total, ours, theirs


@cache
def _piece() -> bytes:
    return random.Random(0).randbytes(_PIECE)


def _write(path: Path, size: int, sync: bool = False) -> None:
    with path.open("wb") as file:
        for start in range(0, size, _PIECE):
            file.write(memoryview(_piece())[: size - start])
        if sync:
            file.flush()
            os.fsync(file.fileno())


def _write_small(folder: Path, count: int) -> None:
    folder.mkdir(exist_ok=True)
    for number in range(count):
        _write(folder / str(number), _SMALL)


@contextmanager
def _stoker(options: Options, store: MinIO, *more: str) -> Iterator[StokerMount]:
    with tempfile.TemporaryDirectory(dir=store.home) as home:
        size = cache_size_for(2 * options.model_size)
        flags = ["--writable", "--cache-dir", f"{home}/cache", "--cache-size", str(size), "--engine", options.engine]
        with mounted(store, Path(home), f"s3://{BUCKET}", [*flags, *more]) as mount:
            mount.status()
            yield mount


@contextmanager
def _s3fs(store: MinIO) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=store.home) as home:
        path = Path(home, "mount")
        command = ["s3fs", BUCKET, str(path), "-f", "-o", f"url={store.endpoint},use_path_request_style"]
        with other_mount(command, path, store.environment()):
            yield path
