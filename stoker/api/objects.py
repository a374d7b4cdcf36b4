"""The records that sources, the catalog and the worker hand to each other."""

from msgspec import Struct


class StoredObject(Struct, frozen=True, array_like=True, gc=False):
    """One version of an object. `key` is relative to its source's root and is never normalised."""

    key: str
    size: int
    version: str
    mtime_ns: int


class Details(Struct, frozen=True, array_like=True, gc=False):
    """What a file system keeps beside an object's bytes. A listing does not have them."""

    mode: int = 0
    """With the type's bits; 0 if the object has none."""
    mtime_ns: int | None = None
    """Only if it was set on purpose."""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """A file or directory in a dataset's tree.

    `id` is 16 bytes that stand for this version of this path. It names the cache files, so none needs invalidating.
    """

    name: str
    size: int
    mtime_ns: int
    id: bytes

    @property
    def is_dir(self) -> bool:
        return self.size == DIRECTORY


DIRECTORY = -1
"""The size of an entry that is a directory."""


class File(Struct, frozen=True, array_like=True, gc=False):
    """All that it takes to fetch a file. The key of `stored` is its path in the tree."""

    id: bytes
    stored: StoredObject


class LeftOut(Struct, frozen=True):
    """A key that the tree cannot show."""

    key: str
    reason: str
