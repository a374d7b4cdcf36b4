"""The PreloadJob resource."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from stoker.api.fields import Rate, Timestamp
from stoker.api.names import MAX_NAME, NAME_PATTERN
from stoker.api.resource import AGE, Column, Condition, Definition, Model, Status, rule, rules

MAX_PATTERNS = 32
MAX_JOBS = 16
"""Of one Dataset at a time. With `MAX_PATTERNS`, it keeps the workers' configuration within a Secret."""

Phase = Literal["Pending", "Scheduled", "Running", "Suspended", "Complete", "Failed"]
Pattern = Annotated[
    str, Field(max_length=256, json_schema_extra=rule("self.trim() != ''", "write a pattern like train/**"))
]
_CRON = r"^\s*(@(hourly|daily|midnight|weekly|monthly|yearly|annually)|(\S+\s+){4}\S+)\s*$"


class PreloadJobSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            rule(
                "!has(self.schedule) || !has(self.ttlSecondsAfterFinished)",
                "a job with a schedule never finishes: leave out ttlSecondsAfterFinished",
            ),
            rule(
                "!self.metadataOnly || (!has(self.bandwidth) && self.placement == 'Spread')",
                "metadataOnly loads no data: leave out bandwidth and placement",
            ),
        )
    )

    dataset: str = Field(pattern=NAME_PATTERN, max_length=MAX_NAME)
    """The name of a Dataset in this namespace."""
    include: list[Pattern] = Field([], max_length=MAX_PATTERNS)
    """Patterns from the Dataset's root, such as train/** or **/*.tar. A folder stands for all below it.
    Without any, every file is loaded."""
    exclude: list[Pattern] = Field([], max_length=MAX_PATTERNS)
    """Patterns of files to leave out, even if they are included."""
    metadata_only: bool = False
    """List the source again and give every worker the listing, but load no data."""
    placement: Literal["Spread", "EveryNode"] = "Spread"
    """Spread puts each block on its owners. EveryNode puts a copy on every node that is not a client, and keeps it
    from counting as spare while this job exists."""
    bandwidth: Rate | None = None
    """The most bytes of the Dataset to load per second, over all workers, such as 500Mi."""
    schedule: str | None = Field(
        None,
        max_length=128,
        json_schema_extra=rule(f"self.matches(r'{_CRON}')", "write five cron fields like '0 2 * * *', or @daily"),
    )
    """When to run, as five cron fields in UTC. Each run lists the source again. Without it, the job runs once, now."""
    suspend: bool = False
    """Pause the run, and start no other."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=2**31 - 1)
    """Delete the job this long after it is Complete or Failed."""


class Run(Model):
    id: str
    """What the workers call it."""
    work: str
    """A digest of what it loads. An edit that changes it starts another run."""
    start_time: Timestamp
    """When it started."""
    end_time: Timestamp | None = None
    """When it became Complete or Failed."""
    progress_time: Timestamp | None = None
    """When `cachedBytes` last changed, while it runs."""


class PreloadJobStatus(Status):
    conditions: list[Condition] = Field(default=[])
    """Complete, with the cause while it is false; and Failed once a run has failed."""
    phase: Phase | None = None
    """Pending while something is in the way, Scheduled before the first run, Running, Suspended, Complete or Failed."""
    run: Run | None = None
    """The present run, or the last."""
    next_run_time: Timestamp | None = None
    """When the schedule starts the next run."""
    snapshot: str | None = None
    """The snapshot that is loaded."""
    total_files: int | None = None
    """The number of files selected."""
    cached_files: int | None = None
    """How many of them are cached. A large file counts in proportion."""
    total_bytes: int | None = None
    """The size of the files selected."""
    cached_bytes: int | None = None
    """How much of it is cached. A byte counts in full once all its copies are."""
    bytes_per_second: int | None = None
    """How fast `cachedBytes` grows, over the last seconds."""
    missing: list[str] | None = None
    """The first few files that a failed run left incomplete."""
    progress: str | None = None
    """`cachedBytes` as a percentage of `totalBytes`, rounded down."""
    size: str | None = None
    """`cachedBytes` and `totalBytes` in short form."""
    files: str | None = None
    """`cachedFiles` and `totalFiles` in short form."""
    rate: str | None = None
    """`bytesPerSecond` in short form."""
    time_left: str | None = None
    """How long the rest takes at that rate."""


class PreloadJob(Model):
    """Loads a Dataset, or part of it, into the cache."""

    spec: PreloadJobSpec
    """What to load, and when."""
    status: PreloadJobStatus | None = None
    """What the workers measure."""


PRELOAD_JOB = Definition(
    PreloadJob,
    plural="preloadjobs",
    short_name="spj",
    scope="Namespaced",
    max_name=2 * MAX_NAME,
    columns=(
        Column("Dataset", "string", ".spec.dataset"),
        Column("Phase", "string", ".status.phase"),
        Column("Progress", "string", ".status.progress"),
        Column("Bytes", "string", ".status.size"),
        Column("Files", "string", ".status.files"),
        Column("Rate", "string", ".status.rate"),
        Column("Left", "string", ".status.timeLeft"),
        AGE,
        Column("Message", "string", '.status.conditions[?(@.type=="Complete")].message'),
    ),
)
