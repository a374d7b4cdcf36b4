"""What is stored of one file, link or directory that the kernel knows."""

from enum import IntEnum

from msgspec import Struct

from stoker.api.objects import StoredObject


class Place(IntEnum):
    NAMED = 0
    SUPERSEDED = 1
    """The store has something else under its name. It can be read for as long as its version can."""
    REMOVED = 2
    """Unlinked or replaced through this mount. It lives on in its draft, and is never published."""


class Record(Struct, omit_defaults=True):
    id: int
    path: str
    mode: int
    mtime_ns: int
    keeps_mtime: bool = False
    """Whether the time was set on purpose, and so goes to the store."""
    place: Place = Place.NAMED
    base: StoredObject | None = None
    """Its last version in the store. For a directory, its marker."""
    handles: dict[int, bool] = {}
    """Whether each may write."""
    request: int = 0
    """The one that made it or last moved it."""

    has_draft: bool = False
    inherited: int = 0
    """The draft's first bytes, which are those of `base` except where they were written."""
    filled: set[int] = set()
    """The inherited blocks that the draft holds. The others are holes."""
    changed: set[int] = set()
    overwritten: bool = False
    """Whether any inherited byte was written to."""
    dirty: bool = False
    pending: bool = False
    """Dirty and closed, so it is the worker's to publish."""
    upload: tuple[str, str] | None = None
    """Key and id, so that the next worker can abort it."""
