"""Measures Stoker against its targets, each beside a peer in the same run, and prints the results as Markdown.

Files go to TMPDIR, which should be on the disk to compare with. A missed target is a result, not an error.
"""

import argparse
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from benchmarks.failure import RunFailed
from benchmarks.machine import describe_machine, prepare_for_mounts, tidy_exit
from benchmarks.options import Options, add_options
from benchmarks.report import Report, Result
from benchmarks.suites import (
    control,
    epochs,
    eviction,
    hits,
    huge,
    members,
    model,
    order,
    peer,
    placement,
    restart,
    scan,
    sidecar,
    spread,
    start,
    walk,
    writes,
)

PROGRAM = "python -m benchmarks"
ON_THIS_MACHINE: dict[str, Callable[[Options], Result]] = {
    "epochs": epochs.run,
    "hits": hits.run,
    "start": start.run,
    "order": order.run,
    "eviction": eviction.run,
    "model": model.run,
    "spread": spread.run,
    "members": members.run,
    "peer": peer.run,
    "writes": writes.run,
    "walk": walk.run,
    "scan": scan.run,
    "restart": restart.run,
    "huge": huge.run,
    "placement": placement.run,
}
SUITES = ON_THIS_MACHINE | {"sidecar": sidecar.run, "control": control.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog=PROGRAM, description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(SUITES)} (default: those that need no cluster)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    add_options(parser)
    arguments = parser.parse_intermixed_args()
    names = arguments.names or list(ON_THIS_MACHINE)

    with tidy_exit("benchmarks"):
        if unknown := [name for name in names if name not in SUITES]:
            raise RunFailed(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(SUITES)}")
        if ON_THIS_MACHINE.keys() & names:
            prepare_for_mounts()
        report = Report(command=f"{PROGRAM} {shlex.join(sys.argv[1:])}".strip(), machine=describe_machine(), results=[])
        _save(report, arguments.json)  # a bad path is found now, not after minutes of measuring
        print(f"`{report.command}` on {report.machine}.\n", flush=True)
        for name in names:
            report.results.append(SUITES[name](Options.from_arguments(arguments)))
            print(report.results[-1].markdown(), flush=True)
            _save(report, arguments.json)


def _save(report: Report, path: Path | None) -> None:
    try:
        if path:
            path.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror}") from None


if __name__ == "__main__":
    main()
