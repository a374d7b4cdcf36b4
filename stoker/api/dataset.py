"""The Dataset resource."""

from typing import Annotated, Literal

from pydantic import Field

from stoker.api.names import MAX_NAME, MAX_RUNTIME_NAME, NAME_PATTERN
from stoker.api.resource import AGE, MESSAGE, Column, Definition, Model, Status, rule

SCHEMES = ("s3", "gs", "oss", "az", "webhdfs", "http", "https")

Phase = Literal["Pending", "Scanning", "Ready", "Failed"]
RuntimeName = Annotated[str, Field(pattern=NAME_PATTERN, max_length=MAX_RUNTIME_NAME)]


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
    endpoint: str | None = Field(
        None,
        max_length=2048,
        json_schema_extra=rule("self.trim().matches('^https?://[^/]')", "write it like https://host:port"),
    )
    """The store's URL where it is not the scheme's public service, such as http://minio.storage:9000."""
    secret_ref: SecretRef | None = None
    """Credentials under their usual names, such as AWS_ACCESS_KEY_ID. Without them, requests are anonymous."""


class DatasetSpec(Model):
    sources: list[Source] = Field(min_length=1, max_length=1)
    """Where the data is: exactly one source."""
    runtimes: list[RuntimeName] = Field(["default"], min_length=1, max_length=1)
    """The CacheRuntime whose workers cache the data: exactly one name."""
    preload: Literal["OnFirstRead", "Never"] = "OnFirstRead"
    """OnFirstRead fills a node's cache in the background once a job reads there, if the data fits.
    Never caches only what is read."""


class DatasetStatus(Status):
    phase: Phase | None = None
    """Pending until a worker has reached the source, Scanning while it is listed, then Ready; or Failed.
    Pods can read from Scanning on."""
    files: int | None = None
    """The number of files. It grows while Scanning."""
    total_bytes: int | None = None
    """The size of all files, in bytes."""
    size: str | None = None
    """`totalBytes` in short form."""
    cached_bytes: int | None = None
    """The bytes cached on the node that has most."""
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
        AGE,
        MESSAGE,
    ),
)
