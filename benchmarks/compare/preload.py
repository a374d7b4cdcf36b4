"""Filling the cache ahead of time, against copying."""

import time

from benchmarks.compare.contenders import COPY, ONE_PROCESS, STOKER
from benchmarks.compare.contest import Turn, against, contest
from benchmarks.generated import Collection, images
from benchmarks.options import Options
from benchmarks.report import Figure, Result
from stoker.api.quantities import GIB, MIB, format_size

_NAMES = [STOKER, ONE_PROCESS, COPY]


def run(options: Options) -> Result:
    small = contest(options, images(options.files), _NAMES, _of_small, trials=1)
    large = contest(
        options, Collection("records", 2 * options.large_files, options.large_size), _NAMES, _of_large, options.trials
    )
    standings = {who: small[who] | large[who] for who in small}
    rows = [*against(standings, "small files", [COPY], 1), *against(standings, "large files", [COPY], 1)]
    method = (
        f"`stoker preload` on a new mount against `rclone copy --transfers 64`, from each command's start: "
        f"{options.files:,} files of 100-200 kB, and {2 * options.large_files} of {format_size(options.large_size)}."
    )
    return Result(
        name="preload",
        method=method,
        peer="Peer",
        rows=rows,
        notes=[],
        standings=standings,
        charted=["small files", "large files"],
    )


def _timed(turn: Turn) -> tuple[float, float]:
    started = time.monotonic()
    turn.place.preload()
    seconds, cpu = turn.place.delay + time.monotonic() - started, turn.place.cpu_seconds()
    turn.check(turn.paths()[-1:])
    return seconds, cpu


def _of_small(turn: Turn) -> dict[str, Figure]:
    (seconds, cpu), count = _timed(turn), turn.data.count
    return {"small files": Figure(count / seconds, "files/s"), "CPU for each": Figure(1e6 * cpu / count, "µs")}


def _of_large(turn: Turn) -> dict[str, Figure]:
    (seconds, cpu), size = _timed(turn), turn.data.total_bytes()
    return {"large files": Figure(size / seconds / MIB, "MiB/s"), "CPU": Figure(cpu * GIB / size, "s/GiB")}
