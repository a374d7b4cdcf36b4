"""`stoker preload`."""

import os
import signal
import time
from pathlib import Path
from typing import Annotated

import typer

from stoker.api.errors import BadInput, StokerError
from stoker.api.quantities import format_size
from stoker.cli.asking import POLL_SECONDS, ask, follow, new_token
from stoker.cli.order_file import read_order
from stoker.cli.preload_job import job_spec, run_job
from stoker.cli.printing import progress_bar
from stoker.cli.targets import AsJson, Context, Namespace, Scope, Target
from stoker.cli.through_operator import RemoteDataset
from stoker.client.order import OrderStream
from stoker.protocol import attributes
from stoker.protocol.status import MountStatus, OrderProgress, PreloadProgress


def preload(
    command: typer.Context,
    target: Target,
    order: Annotated[
        Path | None,
        typer.Option(
            readable=False,
            metavar="FILE",
            help="Keep these files cached just ahead of a reader that reads them in this order. One path a line, "
            "absolute or relative to TARGET, up to 256Mi in all; - is standard input.",
        ),
    ] = None,
    wait: Annotated[bool, typer.Option(help="On a cluster, or with --order: stay until it is done.")] = True,
    include: Annotated[list[str] | None, typer.Option(help="On a cluster: only these, such as '**/*.tar'.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="On a cluster: not these.")] = None,
    bandwidth: Annotated[str | None, typer.Option(help="On a cluster: bytes a second, such as 500Mi.")] = None,
    every_node: Annotated[bool, typer.Option("--every-node", help="On a cluster: a copy on each node.")] = False,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Load everything below TARGET into the cache.

    Through a mount, interrupting the command stops the download. On a cluster it makes a PreloadJob, which goes on.
    """
    path = Scope.of(command, namespace, context).find(target)
    if isinstance(path, RemoteDataset):
        if order is not None:
            raise BadInput("--order follows a reader on one node: run it in the pod, on the mount")
        run_job(path, job_spec(path, include or [], exclude or [], bandwidth, every_node), wait, as_json)
    elif include or exclude or bandwidth or every_node or as_json:
        raise BadInput("--include, --exclude, --bandwidth, --every-node and --json are for a Dataset in a cluster")
    elif order is not None:
        _preload_in_order(path, order, wait)
    elif not wait:
        raise BadInput("--no-wait needs --order: without one, the download lasts as long as the command")
    else:
        _preload_all(path)


def _preload_all(path: Path) -> None:
    ask(path, attributes.STATUS, MountStatus)  # a wrong path gets its one line, with no bar above it
    with progress_bar(in_bytes=True) as bar:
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
    with progress_bar(in_bytes=False) as bar:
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
