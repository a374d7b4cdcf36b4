"""`stoker diff`."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from stoker.api.errors import BadInput
from stoker.cli.through_mount import answer, new_token, print_json
from stoker.protocol import attributes
from stoker.protocol.status import Change, DiffPage


def diff(
    path: Annotated[Path, typer.Argument(readable=False, help="A mount, or a folder or file in one.")],
    old: Annotated[str, typer.Argument(help="An id from `stoker snapshots`.")],
    new: Annotated[str | None, typer.Argument(help="Another. [default: the newest]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show the files below PATH that were added (A), deleted (D) or modified (M) between two snapshots."""
    changes = _changes(path, _checked(old), "" if new is None else _checked(new))
    if as_json:
        print_json({"format": 1, "changes": list(changes)})
        return
    counts: Counter[str] = Counter()
    for change in changes:
        letter = "A" if change.old_size is None else "D" if change.new_size is None else "M"
        counts[letter] += 1
        print(letter, _on_one_line(change.path))
    sys.stdout.flush()
    print(f"{counts['A']:,} added, {counts['D']:,} deleted, {counts['M']:,} modified", file=sys.stderr)


def _checked(snapshot: str) -> str:
    if not re.fullmatch(r"[\w-]{1,64}", snapshot.strip(), re.ASCII):
        raise BadInput(f"{snapshot!r} is not a snapshot's id: `stoker snapshots` lists them")
    return snapshot.strip()


def _changes(path: Path, old: str, new: str) -> Iterator[Change]:
    token = new_token()
    for number in count():
        page = answer(path, f"{attributes.DIFF}{token}.{number}.{old}.{new}", DiffPage)
        yield from page.changes
        if page.done:
            return


def _on_one_line(name: str) -> str:
    """As a JSON string if it could be misread."""
    return name if name.isprintable() and name == name.strip() and not name.startswith('"') else json.dumps(name)
