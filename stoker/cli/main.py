"""The `stoker` command."""

import sys
from typing import Annotated

import typer

from stoker import __version__
from stoker.api.errors import StokerError
from stoker.cli.diff import diff
from stoker.cli.free import free
from stoker.cli.mount import mount
from stoker.cli.preload import preload
from stoker.cli.refresh import refresh
from stoker.cli.snapshots import snapshots
from stoker.cli.status import status
from stoker.cli.worker import worker

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (mount, status, preload, free, refresh, snapshots, diff, worker):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stoker {__version__}")
        raise typer.Exit


@app.callback()
def stoker(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Training data in object storage as a folder, served from a local cache."""
    context.call_on_close(sys.stdout.flush)  # here typer takes a closed pipe quietly; at exit Python would complain


def main() -> None:
    try:
        app(prog_name="stoker")
    except StokerError as error:
        sys.exit(f"stoker: {error}")
