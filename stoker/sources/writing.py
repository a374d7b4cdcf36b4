"""What a store must do to be written to, and how a file's details travel as an object's metadata."""

import contextlib
import stat
from abc import ABC, abstractmethod
from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from stoker.api.errors import StokerError
from stoker.api.objects import Details, StoredObject
from stoker.api.quantities import GIB

MAX_COPY = GIB
"""The most that one request copies inside the store. S3 allows 5 GiB, but may take minutes over it."""
UNFINISHED = ".stoker-upload-"
"""Starts the name of what a store holds only while a file is being put together."""
UNPLACED = -1
_NANO = Decimal(10) ** 9


class Head(NamedTuple):
    stored: StoredObject
    details: Details


class Upload(NamedTuple):
    """An object that is being sent in parts. No one sees it until it is completed."""

    key: str
    id: str


class Part(NamedTuple):
    number: int
    """Rises with `offset`, from 1 to 10,000, and may skip."""
    offset: int
    """`UNPLACED` if the parts before it may still be to come. It is then of unknown length when the upload ends."""
    length: int


class UploadLost(StokerError):
    """The store no longer has the parts, so the upload must start again."""


class StoreWriter(ABC):
    """Keys count from the store's top, and each method makes one attempt. A source that is gone raises VersionGone."""

    copies_parts = False
    """Whether `copy_part` works. If not, `copy` takes any size."""
    keeps_links = True
    has_folders = False
    """Whether a directory stays without a marker, and its marker cannot go before its entries."""
    max_key_bytes = 1024

    @abstractmethod
    async def head(self, key: str) -> Head | None: ...

    @abstractmethod
    async def put(self, key: str, data: bytes, details: Details) -> StoredObject:
        """A key that ends in `/` is a directory."""

    @abstractmethod
    async def copy(self, source: StoredObject, key: str, details: Details) -> StoredObject: ...

    async def append(self, base: StoredObject, tail: bytes, details: Details) -> StoredObject | None:
        """For a store that copies no parts but can add to exactly this version. None where it cannot."""
        return None

    @abstractmethod
    async def delete(self, key: str) -> None:
        """Succeeds if there is no such key."""

    @abstractmethod
    async def begin(self, key: str, details: Details) -> str: ...

    @abstractmethod
    async def put_part(self, upload: Upload, part: Part, data: bytes) -> str:
        """Returns what `complete` must be told of it."""

    async def copy_part(self, upload: Upload, part: Part, source: StoredObject) -> str:
        """The same range of `source`."""
        raise NotImplementedError

    @abstractmethod
    async def complete(self, upload: Upload, tags: Mapping[Part, str], details: Details) -> StoredObject: ...

    @abstractmethod
    async def abort(self, upload: Upload) -> None: ...


def to_metadata(details: Details, prefix: str) -> dict[str, str]:
    """As s3fs-fuse writes them: the mode in decimal, and the time in seconds."""
    metadata = {f"{prefix}mode": str(details.mode)} if details.mode else {}
    if details.mtime_ns is not None:
        metadata[f"{prefix}mtime"] = f"{details.mtime_ns / _NANO:f}"
    return metadata


def from_metadata(headers: Mapping[str, str], prefix: str) -> Details:
    """Any client may have written them, so what makes no sense counts as absent."""
    mode, mtime_ns = 0, None
    with contextlib.suppress(ValueError):
        text = headers.get(f"{prefix}mode", "")
        number = int(text, 8 if text.startswith("0") or len(text) == 6 else 10)  # rclone writes octal
        mode = number if 0 < number <= 0o177777 and stat.S_IFMT(number) else 0
    with contextlib.suppress(ArithmeticError, ValueError):
        seconds = Decimal(headers.get(f"{prefix}mtime", ""))
        mtime_ns = int(seconds * _NANO) if abs(seconds) < 2**33 else None
    return Details(mode, mtime_ns)
