"""What workers and mounts say about themselves. All of it is measured, and travels as camel-case JSON."""

from msgspec import Struct

from stoker.api.objects import LeftOut

STATUS_ROUTE = "/v1/status"
HEALTH_ROUTE = "/healthz"

STATUS_ATTRIBUTE = "user.stoker.status"
"""Read on any path of a mount, this extended attribute holds a `MountStatus`."""
PRELOAD_ATTRIBUTE = "user.stoker.preload."
"""Followed by a token of the caller's choice: preloads the path while it is polled, and holds `PreloadProgress`."""


class _Status(Struct, kw_only=True, rename="camel"):
    pass


class Problem(_Status, kw_only=True):
    reason: str
    """A name from `stoker.api.errors`, such as AccessDenied."""
    message: str


class DatasetStatus(_Status, kw_only=True):
    """One Dataset on one worker."""

    name: str
    uid: str
    generation: str = ""
    snapshot: str = ""
    """Empty until the source has answered. From then on the Dataset can be mounted."""
    sealed: bool = False
    """Whether the scan has ended. Until then `files` and `total_bytes` grow."""
    files: int = 0
    total_bytes: int = 0
    cached_files: int = 0
    cached_bytes: int = 0
    fetched_bytes: int = 0
    """Read from the source since the worker started, in `fetches` reads."""
    fetches: int = 0
    preloading: bool = False
    left_out_count: int = 0
    left_out: list[LeftOut] = []
    """The first few of `left_out_count`."""
    problem: Problem | None = None


class WorkerStatus(_Status, kw_only=True):
    cache_size: int
    cache_used: int
    datasets: list[DatasetStatus]


class Pids(_Status, kw_only=True):
    """Each as its own process sees it: in a cluster, the three are in different containers."""

    keeper: int
    server: int
    worker: int


class MountStatus(DatasetStatus, kw_only=True):
    format: int = 1
    cache_size: int
    cache_used: int
    engine: str
    passthrough: bool
    hits: int
    """Opens that found the whole file in the cache, since the server started."""
    misses: int
    passthrough_opens: int
    pids: Pids


class PreloadProgress(_Status, kw_only=True):
    format: int = 1
    done: bool = False
    files: int = 0
    total_bytes: int = 0
    cached_files: int = 0
    cached_bytes: int = 0
    problem: str | None = None
    """Once done: why not everything is cached."""
