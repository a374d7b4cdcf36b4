"""What commands print."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from rich.progress import Progress


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def progress_bar(*, in_bytes: bool) -> "Progress":
    from rich import console, progress  # slow to import, and `stoker mount` must start fast

    sizes = (progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()) if in_bytes else ()
    return progress.Progress(*progress.Progress.get_default_columns(), *sizes, console=console.Console(stderr=True))
