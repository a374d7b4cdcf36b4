"""The Dataset resource."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from stoker.api.fields import Minutes, Seconds, Size
from stoker.api.names import MAX_NAME, MAX_RUNTIME_NAME, NAME_PATTERN, SNAPSHOT_PATTERN
from stoker.api.resource import AGE, MESSAGE, Column, Definition, Model, Status, rule
from stoker.api.source_config import source_prefixes

SCHEMES = ("s3", "gs", "oss", "az", "webhdfs", "http", "https")

Phase = Literal["Pending", "Scanning", "Ready", "Failed"]
RuntimeName = Annotated[str, Field(pattern=NAME_PATTERN, max_length=MAX_RUNTIME_NAME)]
SnapshotId = Annotated[str, Field(pattern=SNAPSHOT_PATTERN, max_length=64)]


def _folder(source: str) -> str:
    """CEL for a source's path with one slash around each name, as `source_prefixes` reads it."""
    return f"('/' + {source}.path.trim() + '/')" + ".replace('//', '/')" * 8


class SecretRef(Model):
    name: str = Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)
    """The name of a Secret in the Dataset's namespace."""


class Source(Model):
    uri: str = Field(
        max_length=2048,
        json_schema_extra=rule(
            f"self.trim().matches('^({'|'.join(SCHEMES)})://[^/]')",
            f"write it like s3://bucket/prefix; the schemes are {', '.join(SCHEMES)}",
        ),
    )
    """A bucket or a prefix in one, such as s3://ml-data/imagenet. Schemes: s3, gs, oss, az, webhdfs, http, https."""
    path: str = Field(
        "/",
        max_length=254,
        json_schema_extra=rule(
            "!('/' + self.trim() + '/').matches('/[.][.]?/')", "write it like /train, without '.' or '..'"
        ),
    )
    """The folder of the Dataset in which this source appears."""
    endpoint: str | None = Field(
        None,
        max_length=2048,
        json_schema_extra=rule("self.trim().matches('^https?://[^/]')", "write it like https://host:port"),
    )
    """The store's URL where it is not the scheme's public service, such as http://minio.storage:9000."""
    secret_ref: SecretRef | None = None
    """Credentials under their usual names, such as AWS_ACCESS_KEY_ID. Without them, requests are anonymous."""


class Cache(Model):
    replicas: int = Field(default=1, ge=1, le=8)
    """The number of nodes that keep each block."""
    quota: Size | None = None
    """The most that this Dataset may take over all nodes, replicas included, such as 500Gi."""
    priority: int = 0
    """When space is short, Datasets with a lower number give way first."""
    eviction: Literal["Epoch", "LRU"] = "Epoch"
    """For data larger than the cache: Epoch keeps what it has, and LRU what was read last."""
    ttl: Minutes | None = None
    """Empty the cache this long after its last use, such as 12h or 7d; at least 1m."""


class DatasetSpec(Model):
    sources: list[Source] = Field(
        min_length=1,
        max_length=16,
        json_schema_extra=rule(
            f"self.all(a, self.exists_one(b, {_folder('b')}.startsWith({_folder('a')})))",
            "the paths of two sources overlap: give each its own folder, like path: /train",
        ),
    )
    """Where the data is. Several are merged into one tree, each at its own path."""
    runtimes: list[RuntimeName] = Field(["default"], min_length=1, max_length=1)
    """The CacheRuntime whose workers cache the data: exactly one name."""
    consistency: Literal["Snapshot", "Live"] = "Snapshot"
    """A Snapshot mount never changes. A Live mount follows the sources."""
    refresh: Seconds | None = None
    """Snapshot: how often to take a new one; never unless given. Live: how stale a mount may be; 10s unless given."""
    pinned_snapshots: list[SnapshotId] = Field([], max_length=100)
    """The ids of snapshots to keep, however old they get."""
    preload: Literal["OnFirstRead", "OnCreate", "Never"] = "OnFirstRead"
    """OnFirstRead fills the cache in the background once a job reads, if the data fits.
    OnCreate also makes a PreloadJob, once. Never caches only what is read."""
    cache: Cache | None = None
    """How the data is kept."""

    @field_validator("sources")
    @classmethod
    def _apart(cls, sources: list[Source]) -> list[Source]:
        source_prefixes(source.path for source in sources)
        return sources


class DatasetStatus(Status):
    phase: Phase | None = None
    """Pending until a worker has reached the source, Scanning while it is listed, then Ready; or Failed.
    Pods can read from Scanning on."""
    snapshot: str | None = None
    """The id of the newest snapshot."""
    lost_snapshots: list[str] | None = None
    """The last few snapshots whose scanner went away before it had finished. Their mounts moved to the newest."""
    preload_job: str | None = None
    """The PreloadJob that `preload: OnCreate` made. It is not made again."""
    files: int | None = None
    """The number of files. It grows while Scanning."""
    total_bytes: int | None = None
    """The size of all files, in bytes."""
    size: str | None = None
    """`totalBytes` in short form."""
    cached_bytes: int | None = None
    """The bytes cached by their first owners, so each counts once."""
    cached: str | None = None
    """`cachedBytes` as a percentage of `totalBytes`, rounded down."""


class Dataset(Model):
    """Data in object storage that the pods of this namespace can mount as a folder."""

    spec: DatasetSpec
    """Where the data is, and how to cache it."""
    status: DatasetStatus | None = None
    """What the workers measure."""


DATASET = Definition(
    Dataset,
    plural="datasets",
    short_name="sds",
    scope="Namespaced",
    max_name=MAX_NAME,
    columns=(
        Column("Phase", "string", ".status.phase"),
        Column("Files", "integer", ".status.files"),
        Column("Size", "string", ".status.size"),
        Column("Cached", "string", ".status.cached"),
        Column("Snapshot", "string", ".status.snapshot"),
        AGE,
        MESSAGE,
    ),
)
