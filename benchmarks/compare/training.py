"""Shuffled epochs from an empty cache."""

from benchmarks.compare.contenders import LOCAL, ONE_PROCESS, ORDERED, PEERS, S3FS, STOKER
from benchmarks.compare.contest import Turn, against, bounded, contest
from benchmarks.generated import images
from benchmarks.options import Options
from benchmarks.report import Figure, Result, Target
from benchmarks.samples import FolderSamples
from benchmarks.trainer import BATCH_FILES, BATCH_SECONDS, Epoch, busy_share, train

_ALL, _FIRST, _LATER = "busy, all epochs", "busy, first epoch", "busy, later epochs"


def run(options: Options) -> Result:
    data = images(options.files)

    def measure(turn: Turn) -> dict[str, Figure]:
        is_whole, count = turn.who.startswith(STOKER), 1 if turn.who == ONE_PROCESS else options.epochs
        at_most = None if is_whole else options.peer_files
        samples = FolderSamples(turn.place.path)
        first, *later = train(samples, data, count, options.loaders, announce=turn.who == ORDERED, at_most=at_most)
        first = Epoch(first.seconds + turn.place.delay, first.busy_seconds, first.listing_seconds)
        figures = {_FIRST: _busy(first), "listing": Figure(first.listing_seconds, "s")}
        if turn.who == ONE_PROCESS:
            return figures
        seconds = Figure(sum(each.seconds for each in (first, *later)), "s")
        return {_ALL: _busy(first, *later), **figures, **({_LATER: _busy(*later)} if later else {}), "time": seconds}

    standings = contest(options, data, [LOCAL, STOKER, ORDERED, ONE_PROCESS, *PEERS], measure, trials=1)
    rows = [
        *bounded(standings, _ALL, Target("at least", Figure(95, "%"))),
        *bounded(standings, _ALL, Target("at least", Figure(98, "%")), ORDERED),
        *against(standings, _ALL, [S3FS], 8),
        *against(standings, _ALL, PEERS, 1),
    ]
    method = (
        f"{options.epochs} shuffled epochs over {data.count:,} files of 100-200 kB, with {options.loaders} loaders "
        f"and an accelerator that takes {BATCH_FILES} files per {BATCH_SECONDS} s. The listing, and copying first, are "
        "on the clock."
    )
    notes = [
        f"Stoker reads every file. The others list and copy all, read the same {options.peer_files:,} in each "
        "epoch, and have that time scaled up: none fetches ahead, so its rate does not change within an epoch."
    ] * (options.peer_files < data.count)
    return Result(
        name="training", method=method, peer="Peer", rows=rows, notes=notes, standings=standings, charted=[_ALL, _FIRST]
    )


def _busy(*epochs: Epoch) -> Figure:
    return Figure(100 * busy_share(*epochs), "%")
