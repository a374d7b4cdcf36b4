"""`stoker snapshots`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.api.quantities import format_size
from stoker.cli.through_mount import answer, print_json
from stoker.protocol import attributes
from stoker.protocol.status import SnapshotEntry, SnapshotList

_HEADINGS = ("ID", "STARTED", "FILES", "SIZE", "NOTES")


def snapshots(
    path: Annotated[Path, typer.Argument(readable=False, help="Any path in a Stoker mount.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """List the snapshots of a mount's dataset, oldest first."""
    found = answer(path, attributes.SNAPSHOTS, SnapshotList)
    if as_json:
        print_json({"format": found.format, "snapshots": found.snapshots})
        return
    rows = [_HEADINGS, *map(_cells, found.snapshots)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cells(entry: SnapshotEntry) -> tuple[str, ...]:
    notes = {"newest": entry.newest, "mounted": entry.mounted, "pinned": entry.pinned, "listing": not entry.sealed}
    noted = ", ".join(note for note, applies in notes.items() if applies)
    return entry.id, entry.started, f"{entry.files:,}", format_size(entry.total_bytes), noted
