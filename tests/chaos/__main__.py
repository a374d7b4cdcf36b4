"""Runs faults at random against readers and writers that verify every byte. Needs root, for its small disks."""

import argparse
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.failure import RunFailed
from benchmarks.machine import prepare_for_mounts, tidy_exit
from stoker.api.errors import BadInput
from stoker.api.quantities import parse_duration
from tests.chaos import trial
from tests.chaos.machine import Machine


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--time", help="such as 30m (default: each fault once)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="decides the faults and their order")
    parser.add_argument("--brief", action="store_true", help="end each lasting fault after two seconds")
    arguments = parser.parse_args()
    try:
        seconds = parse_duration(arguments.time) if arguments.time else 0
    except BadInput as error:
        parser.error(f"--time: {error}")
    for name in [name for name in os.environ if name.startswith("AWS_") or name == "PYTHONDONTWRITEBYTECODE"]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, NO_GCE_CHECK="true")
    with tidy_exit("chaos"):
        if os.geteuid():
            raise RunFailed("this needs root")
        prepare_for_mounts()
        folder = Path(tempfile.mkdtemp(prefix="stoker-chaos-"))
        print(f"Seed {arguments.seed}. The logs are in {folder}, and stay if anything fails.", flush=True)
        with Machine(folder, arguments.brief) as rig:
            score = trial.run(rig.start(), arguments.seed, seconds)
        score.errors += [f"left behind: {leak}" for leak in rig.leaks()]
        print(f"\n{score}")
        if score.errors:
            sys.exit(1)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
