"""`stoker refresh`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.through_mount import ask, run_errand
from stoker.protocol import attributes
from stoker.protocol.status import MountStatus, Refreshed


def refresh(path: Annotated[Path, typer.Argument(readable=False, help="Any path in a Stoker mount.")]) -> None:
    """List the source again, and take a new snapshot if anything has changed."""
    mount = ask(path, attributes.STATUS, MountStatus)  # first, as the refresh may take PATH out of a Live mount
    found = run_errand(path, attributes.REFRESH, Refreshed)
    print(f"new snapshot {found.snapshot}" if found.changed else f"nothing changed since snapshot {found.snapshot}")
    if not mount.live and mount.snapshot != found.snapshot:
        print(f"this mount stays on snapshot {mount.snapshot}; new mounts get the newest")
