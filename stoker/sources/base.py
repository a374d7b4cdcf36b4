"""What every source offers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from stoker.api.objects import LeftOut, StoredObject
from stoker.sources.writer import Writer


@dataclass(slots=True)
class Page:
    """Part of a listing. Keys and prefixes are whole, relative to the source's root; prefixes end in `/`."""

    objects: list[StoredObject] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    """What only the source can tell is unusable, such as a socket or a dangling link in a local folder."""


class Source(ABC):
    """A tree of objects below one root. Failures are the types in `stoker.api.errors`.

    A `prefix` is empty for the root and otherwise ends in `/`. Directory markers are listed as the store has them,
    as objects whose key ends in `/`.
    """

    identity: str
    """Names the store and the root, without credentials. Equal identity, key and version mean equal bytes."""

    requests: Counter[str]
    """By kind, without retries."""

    ordered: bool = False
    """Whether `list_after` works."""

    @abstractmethod
    async def check(self) -> None:
        """Raise, within a few seconds, whatever keeps this source from being listed. Call it before anything else."""

    @abstractmethod
    def list_dir(self, prefix: str) -> AsyncGenerator[Page]:
        """The objects and prefixes directly below `prefix`; nothing if it does not exist."""

    def list_after(self, key: str) -> AsyncGenerator[Page]:
        """Every object at any depth whose key sorts after `key`, in code point order."""
        raise NotImplementedError

    @abstractmethod
    async def stat(self, key: str) -> StoredObject | None:
        """The object with exactly this key, equal in every field to what a listing gives."""

    @abstractmethod
    async def is_dir(self, prefix: str) -> bool:
        """Whether listing the parent would show this prefix."""

    @abstractmethod
    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes | bytearray:
        """Exactly these bytes of exactly this version, or `VersionGone`. The range lies inside the object."""

    @abstractmethod
    def writer(self, key: str) -> Writer | None:
        """What changes this key, if it can be changed."""

    @abstractmethod
    async def close(self) -> None: ...
