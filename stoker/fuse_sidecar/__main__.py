"""The sidecar's commands. They use argparse, as every millisecond here is added to a pod's start or a mount's stall."""

import argparse
import asyncio
import sys
from pathlib import Path

from stoker.api.errors import Unavailable
from stoker.fuse_sidecar import UNMOUNTED
from stoker.protocol import process
from stoker.protocol.children import keep_running

_WAIT_SECONDS = 30


async def supervise(control_dirs: list[Path]) -> None:
    """A crashed server is back at once, where a crashed container would wait out kubelet's back-off."""
    servers = [keep_running("stoker.fuse_sidecar", ["serve", str(path)], UNMOUNTED.__ne__) for path in control_dirs]
    await asyncio.gather(*servers)
    await asyncio.Future()  # all are unmounted, and a sidecar that exits is started again


async def wait(control_dirs: list[Path]) -> None:
    from stoker.fuse_sidecar.keeper_link import wait_until_served

    try:
        await asyncio.wait_for(asyncio.gather(*map(wait_until_served, control_dirs)), _WAIT_SECONDS)
    except TimeoutError:
        raise Unavailable(f"the datasets are not served after {_WAIT_SECONDS} s") from None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stoker.fuse_sidecar")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (("supervise", "keep one server running for each"), ("wait", "return once each is served")):
        commands.add_parser(name, help=summary).add_argument("control_dirs", type=Path, nargs="+")
    one = commands.add_parser("serve", help="serve one mount")
    one.add_argument("control_dir", type=Path)
    one.add_argument("--engine", choices=["direct", "pyfuse3"], default="direct")
    arguments = parser.parse_args()
    if arguments.command == "serve":
        from stoker.fuse_sidecar.server import serve

        if process.run("server", serve(arguments.control_dir, arguments.engine)):
            sys.exit(UNMOUNTED)
    else:
        process.run("sidecar", (supervise if arguments.command == "supervise" else wait)(arguments.control_dirs))


if __name__ == "__main__":
    main()
