"""Walking a large tree again."""

import math
import os
import time
from dataclasses import replace
from statistics import median

from benchmarks.compare.contenders import (
    LOCAL,
    MOUNTED_PEERS,
    RCLONE,
    S3FS,
    STOKER,
)
from benchmarks.compare.contest import Turn, against, contest
from benchmarks.failure import RunFailed
from benchmarks.generated import tiny_objects
from benchmarks.options import Options
from benchmarks.report import Figure, Result

_WARM_PASSES = 3


def run(options: Options) -> Result:
    data = replace(tiny_objects(options.objects)["nested"], size=0)

    def measure(turn: Turn) -> dict[str, Figure]:
        folders = sorted(turn.place.path.iterdir())
        if turn.who in MOUNTED_PEERS:
            folders = folders[
                : math.ceil(options.peer_files * data.folders / data.count) * (1 if turn.who == S3FS else 20)
            ]

        def walk() -> float:
            started = time.monotonic()
            count = sum(len(names) for folder in folders for _, _, names in os.walk(folder))
            if count < len(folders) * (data.count // data.folders):
                raise RunFailed(f"{turn.who} listed only {count:,} files")
            return count / (time.monotonic() - started)

        cold, warm = walk(), median(walk() for _ in range(_WARM_PASSES))
        return ({} if turn.who == LOCAL else {"cold": Figure(cold, "files/s")}) | {"warm": Figure(warm, "files/s")}

    standings = contest(options, data, [LOCAL, STOKER, S3FS, RCLONE], measure, trials=1)
    method = (
        f"`os.walk` over {data.count:,} files in {data.folders:,} folders. The peers walk only the first few folders."
    )
    rows = against(standings, "warm", [LOCAL], 0.5)
    return Result(
        name="tree", method=method, peer="Peer", rows=rows, notes=[], standings=standings, charted=["cold", "warm"]
    )
