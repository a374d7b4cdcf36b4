"""`stoker mount`."""

import enum
import hashlib
import importlib.util
import os
import secrets
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from stoker.api.errors import BadInput
from stoker.api.quantities import format_size, parse_duration, parse_size
from stoker.api.source_config import SourceConfig
from stoker.fuse_sidecar import mounting
from stoker.fuse_sidecar.local_mount import LocalMount, MountOptions
from stoker.protocol import process
from stoker.protocol.config import (
    MAX_PROCESSES,
    MIN_REFRESH,
    MIN_TIER_SIZE,
    DatasetConfig,
    RuntimeConfig,
    TierConfig,
    WorkerConfig,
)
from stoker.protocol.worker_messages import LIVE, Attach


class Engine(enum.StrEnum):
    direct = "direct"
    pyfuse3 = "pyfuse3"


def mount(
    source: Annotated[str, typer.Argument(help="s3://, gs://, oss://, az://, hdfs://, https:// or a folder.")],
    mountpoint: Annotated[Path, typer.Argument(readable=False, help="An empty folder; made if it is missing.")],
    cache_dir: Annotated[
        Path | None, typer.Option(help="Where the cache is kept. [default: a folder per source in ~/.cache/stoker]")
    ] = None,
    cache_size: Annotated[
        str | None, typer.Option(help="The most disk space to use, such as 10Gi or 500GB. [default: 10Gi]")
    ] = None,
    engine: Annotated[Engine, typer.Option(help="pyfuse3 is the slower reference.")] = Engine.direct,
    allow_other: Annotated[
        bool | None, typer.Option("--allow-other/--no-allow-other", help="Let other users read. [default: as root]")
    ] = None,
    passthrough: Annotated[bool, typer.Option(help="Let the kernel read cache files by itself.")] = True,
    resend: Annotated[
        bool, typer.Option(help="Let the kernel repeat a dead server's requests. Without it they are kept in memory.")
    ] = True,
    deadline: Annotated[str, typer.Option(help="The longest that a call waits for Stoker before it fails.")] = "6m",
    preload: Annotated[bool, typer.Option(help="Fill the cache in the background once cold reads begin.")] = True,
    processes: Annotated[
        int | None, typer.Option(min=1, max=MAX_PROCESSES, help="How many processes fetch. [default: 2]")
    ] = None,
    snapshot: Annotated[str | None, typer.Option(help="Show this earlier snapshot; see `stoker snapshots`.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Show changes in the source as they happen.")] = False,
    refresh: Annotated[str | None, typer.Option(help="How stale a --live mount may be. [default: 10s]")] = None,
    writable: Annotated[bool, typer.Option("--writable", help="Let programs change the source.")] = False,
    write_back: Annotated[
        bool, typer.Option("--write-back", help="Let close() return once a file is safe on this machine's disk.")
    ] = False,
    drain: Annotated[
        str | None, typer.Option(help="How long unmounting a --writable mount waits for uploads. [default: 5m]")
    ] = None,
    worker: Annotated[
        Path | None, typer.Option(help="The socket of a `stoker worker`. SOURCE is then one of its datasets.")
    ] = None,
) -> None:
    """Show SOURCE as a folder, until interrupted."""
    if (write_back or drain) and not writable:
        raise BadInput(f"{'--write-back' if write_back else '--drain'} needs --writable")
    if writable and (snapshot is not None or refresh):
        raise BadInput("a --writable mount always shows the present: leave out --snapshot and --refresh")
    shown, mount_id = _shown_snapshot(snapshot, live or writable), secrets.token_hex(16) * writable
    if engine is Engine.pyfuse3 and not importlib.util.find_spec("pyfuse3"):
        raise BadInput("--engine pyfuse3 needs an extra: install stoker[pyfuse3]")
    mounting.check_device()
    target = _resolved(mountpoint)
    allow_other = os.geteuid() == 0 if allow_other is None else allow_other
    if parse_duration(deadline) < 1:
        raise BadInput(f"--deadline {deadline} is too short: the least is 1s")
    drain_seconds = parse_duration(drain or "5m")
    options = MountOptions(engine.value, allow_other, passthrough, drain_seconds, resend, parse_duration(deadline))
    if worker:
        if cache_dir or cache_size or processes or refresh or write_back or not preload:
            raise BadInput(
                "with --worker, cache, processes, refresh, write-back and preload are set in the worker's file"
            )
        local = LocalMount(
            _resolved(worker), Attach(dataset=source.strip(), snapshot=shown, mount=mount_id), target, options
        )
    else:
        source, folder = _normalised(source)
        dataset = _dataset(source, shown, _staleness(refresh, live), preload, writable)
        dataset = replace(dataset, write_back=write_back)
        cache = _resolved(cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stoker", dataset.uid))
        _check_apart(target, cache, folder)
        tier = TierConfig(path=str(cache), size=_size("10Gi" if cache_size is None else cache_size))
        runtime = RuntimeConfig(tiers=(tier,), processes=processes or 2, keep_unlisted=True)
        config = WorkerConfig(runtime=runtime, datasets=(dataset,))
        local = LocalMount(config, Attach(dataset=dataset.name, snapshot=shown, mount=mount_id), target, options)
    process.run("keeper", local.run())


def _shown_snapshot(snapshot: str | None, live: bool) -> str:
    if snapshot is None:
        return LIVE if live else ""
    if live:
        raise BadInput("--snapshot shows the past and --live the present: give one of them")
    if not snapshot.strip():
        raise BadInput("--snapshot is empty: give an id from `stoker snapshots`")
    return snapshot.strip()


def _staleness(refresh: str | None, live: bool) -> float:
    if refresh is None:
        return 0
    if not live:
        raise BadInput("--refresh needs --live, as a snapshot never changes under a mount")
    if parse_duration(refresh) < MIN_REFRESH:
        raise BadInput(f"--refresh {refresh} is too short: the least is {MIN_REFRESH:g}s")
    return parse_duration(refresh)


def _size(text: str) -> int:
    size = parse_size(text)
    if size < MIN_TIER_SIZE:
        raise BadInput(f"--cache-size {text} is {size} bytes, and the least is {format_size(MIN_TIER_SIZE)}")
    return size


def _dataset(source: str, snapshot: str, refresh: float, preload: bool, writable: bool) -> DatasetConfig:
    earlier = snapshot not in ("", LIVE)
    return DatasetConfig(
        name=_shown(source),
        uid=hashlib.sha256(os.fsencode(source)).hexdigest()[:16],
        sources=(SourceConfig(uri=source, writable=writable, trusted=True),),
        generation=None if earlier else secrets.token_hex(8),
        consistency="Live" if snapshot == LIVE else "Snapshot",
        refresh=refresh,
        pinned_snapshots=(snapshot,) if earlier else (),
        preload="OnFirstRead" if preload else "Never",
    )


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path.expanduser()))


def _normalised(source: str) -> tuple[str, Path | None]:
    """One spelling for each source, so that each has one cache; and the folder, if it is local."""
    source = source.strip()
    if not source:
        raise BadInput("SOURCE is empty: give a URL such as s3://bucket/prefix, or a folder")
    if "://" in source and not source.startswith("file://"):
        return source.rstrip("/") if not source.endswith("://") else source, None
    folder = _resolved(Path(source.removeprefix("file://")))
    return str(folder), folder


def _shown(source: str) -> str:
    """Without the parts of a URL that can hold credentials."""
    if "://" not in source:
        return source
    scheme, rest = source.split("://", 1)
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"


def _check_apart(target: Path, cache: Path, folder: Path | None) -> None:
    """A worker that read or wrote through its own mount would wait for itself."""
    if cache.is_relative_to(target):
        raise BadInput(f"the cache directory {cache} is inside the mountpoint")
    if folder and (target.is_relative_to(folder) or folder.is_relative_to(target)):
        raise BadInput(f"the mountpoint {target} and the source {folder} overlap")
    if folder and cache.is_relative_to(folder):
        raise BadInput(f"the cache directory {cache} is inside the source: choose another with --cache-dir")
