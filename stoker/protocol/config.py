"""A worker's configuration: one value, replaced whole when anything changes.

In a cluster it arrives in parts, as Secrets in Stoker's namespace that carry `RUNTIME_LABEL`: one with a
`RuntimeConfig` under `RUNTIME_KEY`, and one for each Dataset with a `DatasetConfig` under `DATASET_KEY`, as JSON.
"""

import os
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stoker.api.quantities import MIB
from stoker.api.source_config import SourceConfig

RUNTIME_LABEL = "stoker.dev/runtime"
RUNTIME_KEY = "runtime.json"
DATASET_KEY = "dataset.json"
HTTP_PORT = 9400
MIN_TIER_SIZE = MIB

FileName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=128)]


class _Config(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    format: Literal[1] = 1


class TierConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    path: str
    """The same in the worker's container as on its node, so that the keeper can bind it."""
    size: Annotated[int, Meta(ge=MIN_TIER_SIZE)]


class RuntimeConfig(_Config, frozen=True, kw_only=True):
    tiers: Annotated[tuple[TierConfig, ...], Meta(min_length=1, max_length=1)]
    token: str = ""
    """The bearer token of the HTTP API. Without one, the API answers only health checks."""
    keep_unlisted: bool = False
    """Whether the caches of Datasets that are not configured stay until their space is needed, or go at once."""

    def __repr__(self) -> str:
        return f"RuntimeConfig(tiers={self.tiers})"


class DatasetConfig(_Config, frozen=True, kw_only=True):
    name: str
    """What mounts ask for: `NAMESPACE/NAME` in a cluster."""
    uid: FileName
    """Names the cache directory, so that a Dataset made again under an old name inherits nothing."""
    sources: Annotated[tuple[SourceConfig, ...], Meta(min_length=1, max_length=1)]
    generation: str = ""
    """A new value asks for a new snapshot. So does a change of source, but not of credentials."""
    preload: Literal["OnFirstRead", "Never"] = "OnFirstRead"


class WorkerConfig(_Config, frozen=True, kw_only=True):
    runtime: RuntimeConfig
    datasets: tuple[DatasetConfig, ...] = ()


def write_config(path: Path, config: WorkerConfig) -> None:
    """Replaces the file in one step. Only its owner can read it, as it holds credentials."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(msgspec.json.encode(config))
    os.replace(file.name, path)
