"""`stoker status`."""

from pathlib import Path
from typing import Annotated

import typer

from stoker.api.quantities import format_size
from stoker.cli.through_mount import ask, print_json
from stoker.protocol import attributes
from stoker.protocol.status import MountStatus


def status(
    mountpoint: Annotated[Path, typer.Argument(readable=False, help="Any path in a Stoker mount.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show what a mount holds, how much of it is cached, and how reads are served."""
    found = ask(mountpoint, attributes.STATUS, MountStatus)
    if as_json:
        print_json(found)
        return
    for label, text in _lines(found):
        print(f"{label:<12} {text}")


def _lines(found: MountStatus) -> list[tuple[str, str]]:
    share = 100 * found.cached_bytes // found.total_bytes if found.total_bytes else 100
    lines = [
        ("Dataset", found.name),
        ("Snapshot", found.snapshot + ("" if found.sealed else " (still being listed)")),
        ("Live", "changes in the source show as they happen" if found.live else ""),
        ("Files", f"{found.files:,} ({format_size(found.total_bytes)})"),
        ("Cached", f"{format_size(found.cached_bytes)} ({share}%)" + (", preloading" if found.preloading else "")),
        ("Cache", f"{format_size(found.cache_used)} used of {format_size(found.cache_size)}"),
        ("Pinned", f"{format_size(found.pinned_bytes)} ahead of readers" if found.pinned_bytes else ""),
        ("Pending", f"{found.pending_files:,} files ({format_size(found.pending_bytes)})" if found.writable else ""),
        ("Opens", f"{found.hits:,} hits, {found.misses:,} misses, {found.passthrough_opens:,} by passthrough"),
        ("Fetched", f"{format_size(found.fetched_bytes)} in {found.fetches:,} reads"),
        ("Damaged", f"{found.damaged_files:,} cache files were dropped" if found.damaged_files else ""),
        ("From peers", format_size(found.peer_bytes) if found.peer_bytes else ""),
        ("Engine", f"{found.engine}, passthrough {'on' if found.passthrough else 'off'}"),
        ("Processes", f"keeper {found.pids.keeper}, server {found.pids.server}, worker {found.pids.worker}"),
    ]
    if found.problem:
        lines.append(("Problem", found.problem.message))
    if found.upload_problem:
        lines.append(("Problem", f"an upload is being tried again: {found.upload_problem}"))
    if found.refresh_problem:
        lines.append(("Problem", f"the last refresh failed: {found.refresh_problem}"))
    if found.left_out_count:
        lines.append(("Left out", f"{found.left_out_count:,} keys"))
        lines += [("", f"{item.key!r}: {item.reason}") for item in found.left_out]
    return [(label, text) for label, text in lines if text]
