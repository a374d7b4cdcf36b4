"""`stoker free`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.api.quantities import format_size
from stoker.cli.through_mount import run_errand
from stoker.protocol import attributes
from stoker.protocol.status import Freed


def free(path: Annotated[Path, typer.Argument(readable=False, help="A mount, or a folder or file in one.")]) -> None:
    """Remove everything below PATH from the cache, on every node. The source is not touched."""
    print(f"freed {format_size(run_errand(path, attributes.FREE, Freed).freed_bytes)}")
