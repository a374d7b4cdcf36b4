"""The few requests that each kind of store implements. `rooted` builds a whole Source from them."""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stoker.api.errors import AccessDenied, NotFound, VersionGone
from stoker.api.objects import StoredObject
from stoker.sources.base import Page
from stoker.sources.writing import StoreWriter

PAGE_SIZE = 1000
SECOND = 1_000_000_000


@dataclass(frozen=True, slots=True)
class Query:
    prefix: str
    after: str | None = None
    """None asks for one level. A key asks an ordered store for every depth, from that key on."""
    limit: int = PAGE_SIZE
    cursor: Any = None
    """What the store returned with the previous page."""


class Store(ABC):
    """A bucket or a file system. Keys count from its top, and each method makes one attempt."""

    name: str
    """The start of a source's identity: no credentials, no trailing slash."""

    ordered = False

    has_folders = False
    """Whether keys are paths. Listing a missing folder then raises NotFound, as listing a missing bucket does."""

    writer: StoreWriter | None = None

    @abstractmethod
    async def list_page(self, query: Query) -> tuple[Page, Any]:
        """One page, and the cursor of the next or None."""

    @abstractmethod
    async def stat(self, key: str) -> StoredObject | None: ...

    @abstractmethod
    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes | bytearray: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def is_object(self, root: str) -> bool:
        """Whether a source's root is one object and not a tree. Raises if it cannot be used as either."""
        try:
            page, cursor = await self.list_page(Query(f"{root}/" if root else "", limit=1))
        except (NotFound, AccessDenied):
            with suppress(NotFound, AccessDenied):  # reading one object needs no right to list
                if root and await self.stat(root):
                    return True
            raise
        if page.objects or page.prefixes or cursor is not None or self.has_folders or not root:
            return False
        return await self.stat(root) is not None

    async def is_dir(self, prefix: str) -> bool:
        page, cursor = await self.list_page(Query(prefix, limit=1))
        while cursor is not None and not (page.objects or page.prefixes):
            page, cursor = await self.list_page(Query(prefix, cursor=cursor))
        return bool(page.objects or page.prefixes)


def gone(stored: StoredObject) -> VersionGone:
    return VersionGone(f"{stored.key!r} was replaced or deleted")


def no_bucket(name: str) -> NotFound:
    return NotFound(f"bucket {name} does not exist")
