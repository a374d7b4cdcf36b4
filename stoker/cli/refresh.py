"""`stoker refresh`."""

from pathlib import Path

import typer

from stoker.cli.asking import ask, run_errand
from stoker.cli.printing import print_json
from stoker.cli.targets import AsJson, Context, Namespace, Scope, Target
from stoker.protocol import attributes
from stoker.protocol.status import MountStatus, Refreshed


def refresh(
    command: typer.Context,
    target: Target,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """List the source again, and take a new snapshot if anything has changed."""
    place = Scope.of(command, namespace, context).find(target)
    # First, as the refresh may take the path out of a Live mount.
    mount = ask(place, attributes.STATUS, MountStatus) if isinstance(place, Path) else None
    found = run_errand(place, attributes.REFRESH, Refreshed)
    if as_json:
        print_json({"format": found.format, "snapshot": found.snapshot, "changed": found.changed})
        return
    print(f"new snapshot {found.snapshot}" if found.changed else f"nothing changed since snapshot {found.snapshot}")
    if mount and not mount.live and mount.snapshot != found.snapshot:
        print(f"this mount stays on snapshot {mount.snapshot}; new mounts get the newest")
