"""The names and paths on which the chart, the operator, the webhook and the node plugin agree."""

import re
from enum import StrEnum
from pathlib import PurePosixPath

from stoker.api.errors import BadInput

GROUP = "stoker.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

DATASETS_ANNOTATION = f"{GROUP}/datasets"

CSI_DRIVER = f"csi.{GROUP}"
DATASET_ATTRIBUTE = "dataset"
ROLE_ATTRIBUTE = "role"

RUN_DIR = PurePosixPath("/run/stoker")
"""On every node: one folder for each CacheRuntime whose worker runs there."""
WORKER_SOCKET = "worker.sock"

NAME_PATTERN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
MAX_NAME = 63
MAX_RUNTIME_NAME = 40
"""A runtime's name is part of its pods' names, and of a socket's path."""


class VolumeRole(StrEnum):
    """A pod has two CSI volumes for each Dataset."""

    DATA = "data"
    """The FUSE mount that its containers read."""
    CONTROL = "control"
    """The keeper's socket and the cache, for its sidecar alone."""


def checked_name(text: str, what: str) -> str:
    """`text`, if it is a DNS label. Such a name is also safe as one part of a path."""
    if len(text) > MAX_NAME or not re.fullmatch(NAME_PATTERN, text):
        raise BadInput(f"{text[:80]!r} is not a {what}: use up to {MAX_NAME} lower-case letters, digits and '-'")
    return text
