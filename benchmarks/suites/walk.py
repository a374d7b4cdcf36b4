"""A first read and a walk of a million objects, from an empty cache."""

import os
import time

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection, tiny_objects
from benchmarks.machine import scratch_folder
from benchmarks.options import Options
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.stoker_mount import cache_size_for, stoker_mount
from benchmarks.store.process import slow_store
from benchmarks.suites.scan import one_cursor_rate
from benchmarks.usage import anonymous_bytes, cpu_seconds_by_role, peak_memory
from stoker.api.quantities import MIB


def run(options: Options) -> Result:
    rows, notes = [], []
    for shape, data in tiny_objects(options.objects).items():
        shape_rows, note = _measure(shape, data, options)
        rows += shape_rows
        notes.append(note)
    method = (
        f"{options.objects:,} objects with keys of 40 bytes, {options.delay_ms} ms away. From starting `stoker mount`, "
        "the last object is read, and then `os.walk` names them all. The peer is timed on its first pages."
    )
    return Result(name="walk", method=method, peer="One listing cursor", rows=rows, notes=notes)


def _measure(shape: str, data: Collection, options: Options) -> tuple[list[Row], str]:
    size, key = cache_size_for(400 * data.count), data.key(data.count - 1)
    with scratch_folder(size) as scratch, slow_store(data, delay=options.delay) as store:
        alone = data.count / one_cursor_rate(store)
        store.take_counts()
        with (
            stoker_mount(store, scratch, size, options.engine) as mount,
            peak_memory(mount.pid, anonymous_bytes) as peak,
        ):
            is_right = data.matches(key, (mount.path / key).read_bytes())
            first = time.monotonic() - mount.started
            found = sum(len(names) for _, _, names in os.walk(mount.path))
            walked = time.monotonic() - mount.started
            pids = mount.status().pids
            seconds = cpu_seconds_by_role({pids.worker: "worker", pids.server: "server"})
        if not is_right or found != data.count:
            raise RunFailed(f"the walk found {found:,} of {data.count:,} files, or {key} had wrong bytes")
        seconds["store"] = store.take_counts().cpu_seconds
    rows = [
        Row(f"{shape}: first read", Figure(first, "s"), None, Target("at most", Figure(2, "s"))),
        Row(f"{shape}: walked", Figure(walked, "s"), Figure(alone, "s"), Target("at most", Figure(45, "s"))),
        Row(f"{shape}: peak anonymous memory", Figure(peak.total / MIB, "MiB")),
    ]
    return rows, f"Processor time, {shape}: {', '.join(f'{role} {used:.1f} s' for role, used in seconds.items())}."
