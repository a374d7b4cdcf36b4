"""From starting `stoker mount` to the first byte read."""

import sys
import time
from statistics import median

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection, images
from benchmarks.machine import scratch_folder
from benchmarks.options import Options
from benchmarks.programs import output_of
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.stoker_mount import cache_size_for, stoker_mount
from benchmarks.store.bucket import BUCKET
from benchmarks.store.process import SlowStore, slow_store

_TARGET = Target("at most", Figure(2, "s"))
# The monotonic clock is the machine's, so the peer's exit stays out of its time.
_BARE_GET = "import sys, time, urllib.request; urllib.request.urlopen(sys.argv[1]).read(1); print(time.monotonic())"


def run(options: Options) -> Result:
    data = images(options.files)
    key = data.key(data.count - 1)  # the one that a scan reaches last
    with slow_store(data, delay=options.delay) as store:
        rounds = [(_with_stoker(store, data, key, options), _bare(store, key)) for _ in range(options.rounds)]
    stoker, bare = zip(*rounds, strict=True)
    return Result(
        name="start",
        method=(
            f"From starting the command to the first byte of the last of {data.count:,} objects, with an empty cache "
            f"and the store {options.delay_ms} ms away. Medians of {options.rounds} interleaved rounds."
        ),
        peer="Python and one GET",
        rows=[Row("start to first read", Figure(median(stoker), "s"), Figure(median(bare), "s"), _TARGET)],
        notes=[f"Engine `{options.engine}`; Stoker took from {min(stoker):.2f} to {max(stoker):.2f} s."],
    )


def _with_stoker(store: SlowStore, data: Collection, key: str, options: Options) -> float:
    with (
        scratch_folder(cache_size_for(0)) as scratch,
        stoker_mount(store, scratch, cache_size_for(data.total_bytes()), options.engine) as mount,
        open(mount.path / key, "rb", buffering=0) as file,
    ):
        first = file.read(1)
        seconds = time.monotonic() - mount.started
        if not data.matches(key, first + file.read()):
            raise RunFailed(f"wrong bytes in {key}")
    return seconds


def _bare(store: SlowStore, key: str) -> float:
    command = [sys.executable, "-c", _BARE_GET, f"{store.endpoint}/{BUCKET}/{key}"]
    started = time.monotonic()
    return float(output_of(command, environment=store.environment())) - started
