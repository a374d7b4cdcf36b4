"""The CacheRuntime resource."""

from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema, field_validator

from stoker.api.names import MAX_RUNTIME_NAME
from stoker.api.quantities import SIZE_PATTERN, parse_size
from stoker.api.resource import AGE, MESSAGE, Column, Definition, Model, Status, rule

_INT_OR_STRING = {"x-kubernetes-int-or-string": True}
Quantity = Annotated[int | str, WithJsonSchema(_INT_OR_STRING)]
_IS_SIZE = rule(f"type(self) == int || self.matches(r'{SIZE_PATTERN}')", "write a size like 500Gi or 2TB")
Size = Annotated[int, WithJsonSchema({**_INT_OR_STRING, "maxLength": 32, **_IS_SIZE})]


class Tier(Model):
    medium: Literal["Disk"] = "Disk"
    """What holds the cache."""
    path: str = Field(
        max_length=1024,
        json_schema_extra=rule(
            "self.trim().matches('^/+[^/]') && !(self.trim() + '/').contains('/../')",
            "write an absolute path below / without '..', like /mnt/nvme/stoker",
        ),
    )
    """A folder on each node, made if missing. The cache goes in a subfolder named after the runtime."""
    size: Size
    """The most that the cache may take on each node, such as 500Gi or 2TB."""

    @field_validator("size", mode="before")
    @classmethod
    def _in_bytes(cls, size: str | int) -> int:
        return parse_size(size)


class Toleration(Model):
    key: str | None = None
    """The taint's key. With none, and the operator Exists, every taint is tolerated."""
    operator: Literal["Exists", "Equal"] | None = None
    """Whether any value matches, or only `value` (the default)."""
    value: str | None = None
    """The taint's value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. With none, all match."""
    toleration_seconds: int | None = None
    """How long a worker stays after a NoExecute taint appears. With none, it stays."""


class Resources(Model):
    requests: dict[str, Quantity] | None = None
    """What the scheduler reserves for a worker, by resource name."""
    limits: dict[str, Quantity] | None = None
    """The most that a worker may use, by resource name."""


class CacheRuntimeSpec(Model):
    tiers: list[Tier] = Field(min_length=1, max_length=1)
    """Where each worker keeps its cache: exactly one tier."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels of the nodes that run a worker; all nodes if empty. Pods can mount only on these nodes."""
    tolerations: list[Toleration] = Field(default_factory=list)
    """The taints that workers tolerate."""
    resources: Resources | None = None
    """The compute resources of each worker."""


class CacheRuntimeStatus(Status):
    workers: int | None = None
    """The number of nodes that should run a worker."""
    ready_workers: int | None = None
    """The number of workers that answer."""
    capacity: str | None = None
    """The cache size of the workers that answer, summed."""
    used: str | None = None
    """How much of `capacity` is taken."""


class CacheRuntime(Model):
    """A cache on a set of nodes, with one worker on each."""

    spec: CacheRuntimeSpec
    """Which nodes cache, and where."""
    status: CacheRuntimeStatus | None = None
    """What the workers measure."""


CACHE_RUNTIME = Definition(
    CacheRuntime,
    plural="cacheruntimes",
    short_name="scr",
    scope="Cluster",
    max_name=MAX_RUNTIME_NAME,
    columns=(
        Column("Workers", "integer", ".status.workers"),
        Column("Ready", "integer", ".status.readyWorkers"),
        Column("Capacity", "string", ".status.capacity"),
        Column("Used", "string", ".status.used"),
        AGE,
        MESSAGE,
    ),
)
