"""`stoker preload`."""

import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stoker.api.errors import BadInput, StokerError
from stoker.api.quantities import format_size
from stoker.cli.order_file import read_order
from stoker.cli.through_mount import POLL_SECONDS, ask, follow, new_token
from stoker.client.order import OrderStream
from stoker.protocol import attributes
from stoker.protocol.status import MountStatus, OrderProgress, PreloadProgress

if TYPE_CHECKING:
    from rich.progress import Progress


def preload(
    path: Annotated[Path, typer.Argument(readable=False, help="A mount, or a folder or file in one.")],
    order: Annotated[
        Path | None,
        typer.Option(
            readable=False,
            metavar="FILE",
            help="Keep these files cached just ahead of a reader that reads them in this order. One path a line, "
            "absolute or relative to PATH, up to 256Mi in all; - is standard input.",
        ),
    ] = None,
    wait: Annotated[bool, typer.Option(help="With --order: stay until every file is fetched or passed.")] = True,
) -> None:
    """Load everything below PATH into the cache. Interrupting the command stops the download."""
    if order is not None:
        _preload_in_order(path, order, wait)
    elif not wait:
        raise BadInput("--no-wait needs --order: without one, the download lasts as long as the command")
    else:
        _preload_all(path)


def _preload_all(path: Path) -> None:
    ask(path, attributes.STATUS, MountStatus)  # a wrong path gets its one line, with no bar above it
    with _bar(in_bytes=True) as bar:
        task = bar.add_task("listing", total=None)
        for state in follow(path, attributes.PRELOAD + new_token(), PreloadProgress):
            if state.files:
                files = f"{state.cached_files:,}/{state.files:,} files"
                bar.update(task, description=files, total=state.total_bytes, completed=state.cached_bytes)
    where = ", spread over the cluster because they do not fit this node" if state.spread else ""
    print(f"{state.files:,} files ({format_size(state.total_bytes)}) are cached{where}")


def _preload_in_order(path: Path, file: Path, wait: bool) -> None:
    ask(path, attributes.STATUS, MountStatus)
    root, paths = read_order(file, path)
    stream = OrderStream(root, follows_reader=False)
    for each in paths:
        stream.add(each)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        stream.flush()
        state = _wait_for(stream, len(paths)) if wait else _progress(stream)
    except BaseException:
        stream.end()
        raise
    if not wait:
        print(f"announced the order of {len(paths):,} files")
        return
    # The order is not ended: the reader has yet to read what is in the window.
    passed = f", and the reader passed {state.skipped_files:,} before their turn" if state.skipped_files else ""
    print(f"{state.fetched_files:,} files were fetched in order{passed}")
    if state.failed_files:
        first = " ".join(state.first_failure.splitlines())
        raise StokerError(f"{state.failed_files:,} of {len(paths):,} files failed, first {first}")


def _wait_for(stream: OrderStream, files: int) -> OrderProgress:
    with _bar(in_bytes=False) as bar:
        task, said = bar.add_task("fetching", total=files), False
        while True:
            state = _progress(stream)
            handled = state.fetched_files + state.skipped_files + state.failed_files
            failed = f", {state.failed_files:,} failed" if state.failed_files else ""
            bar.update(task, description=f"{handled:,}/{files:,} files{failed}", completed=handled)
            if state.done:
                return state
            if state.waiting and not said:
                said = True
                bar.console.print("the window is full: waiting for the reader to move", highlight=False)
            time.sleep(POLL_SECONDS)


def _progress(stream: OrderStream) -> OrderProgress:
    """Announces the order again if the worker was restarted."""
    while True:
        state = ask(Path(os.fsdecode(stream.root)), attributes.ORDER_STATE + stream.token, OrderProgress)
        if not state.problem and state.received_bytes == stream.sent:
            return state
        if not stream.flush():
            raise StokerError(state.problem or "the worker lost a part of the order: run the command again")


def _bar(*, in_bytes: bool) -> "Progress":
    from rich import console, progress  # slow to import, and `stoker mount` must start fast

    sizes = (progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()) if in_bytes else ()
    return progress.Progress(*progress.Progress.get_default_columns(), *sizes, console=console.Console(stderr=True))
