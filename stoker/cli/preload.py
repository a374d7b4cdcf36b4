"""`stoker preload`."""

import secrets
import time
from pathlib import Path
from typing import Annotated

import typer

from stoker.api.errors import StokerError
from stoker.api.quantities import format_size
from stoker.cli.through_mount import ask
from stoker.protocol import attributes
from stoker.protocol.status import PreloadProgress

_POLL_SECONDS = 0.1


def preload(path: Annotated[Path, typer.Argument(readable=False, help="A mount, or a folder or file in one.")]) -> None:
    """Load everything below PATH into the cache. Interrupting the command stops the download."""
    from rich import console, progress  # slow to import, and `stoker mount` must start fast

    attribute = attributes.PRELOAD + secrets.token_hex(8)
    state = ask(path, attribute, PreloadProgress)
    columns = (progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
    with progress.Progress(
        *progress.Progress.get_default_columns(), *columns, console=console.Console(stderr=True)
    ) as bar:
        task = bar.add_task("listing", total=None)
        while not state.done:
            time.sleep(_POLL_SECONDS)
            state = ask(path, attribute, PreloadProgress)
            if state.files:
                files = f"{state.cached_files:,}/{state.files:,} files"
                bar.update(task, description=files, total=state.total_bytes, completed=state.cached_bytes)
    if state.problem:
        raise StokerError(state.problem)
    where = ", spread over the cluster because they do not fit this node" if state.spread else ""
    print(f"{state.files:,} files ({format_size(state.total_bytes)}) are cached{where}")
