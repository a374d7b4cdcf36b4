"""A Source made of a store and a root in it. What all stores share is here: paging, retries and the first check."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from stoker.api.errors import BadInput, NotFound, StokerError, Unavailable
from stoker.api.objects import LeftOut, StoredObject
from stoker.sources.base import Page, Source
from stoker.sources.retries import retry
from stoker.sources.store import Query, Store
from stoker.sources.writer import Writer

T = TypeVar("T")

PATIENCE = 60.0
CHECK_PATIENCE = 1.5
CHECK_TIMEOUT = 5.0


class RootedSource(Source):
    def __init__(self, store: Store, root: str, secrets: Iterable[str] = (), writable: bool = False) -> None:
        self.requests = Counter()
        self.identity = f"{store.name}/{root}"
        self.ordered = store.ordered
        self._store = store
        self._root = root
        self._writable = writable
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._base = f"{root}/" if root else ""
        self._only: str | None = None  # the tree's one key, when the root is an object

    async def check(self) -> None:
        try:
            async with asyncio.timeout(CHECK_TIMEOUT):
                is_object = await self._ask("list", partial(self._store.is_object, self._root), CHECK_PATIENCE)
        except TimeoutError:
            raise Unavailable(f"{self.identity}: no answer within {CHECK_TIMEOUT:g} s") from None
        if is_object and self._writable:
            raise BadInput(f"{self.identity} is one object, and a writable source must be a folder")
        if is_object:
            self._only = self._root.rpartition("/")[2]
            self._base = self._root.removesuffix(self._only)

    def list_dir(self, prefix: str) -> AsyncGenerator[Page]:
        return self._pages(prefix, None)

    def list_after(self, key: str) -> AsyncGenerator[Page]:
        if not self.ordered:
            raise NotImplementedError
        return self._pages("", key)

    async def _pages(self, prefix: str, after: str | None) -> AsyncGenerator[Page]:
        if self._only is not None:
            if not prefix and self._only > (after or "") and (stored := await self.stat(self._only)):
                yield Page([stored])
            return
        if prefix and not self._may_be_dir(prefix):
            return
        query = Query(self._base + prefix, None if after is None else self._base + after)
        while True:
            try:
                page, cursor = await self._ask("list", partial(self._store.list_page, query))
            except NotFound:
                if prefix and self._store.has_folders and query.cursor is None:
                    return
                raise
            yield self._relative(page, self._base + (after or ""))
            if cursor is None:
                return
            if cursor == query.cursor:
                raise StokerError(f"{self.identity}: the store repeats one page of a listing")
            query = replace(query, cursor=cursor)

    def _relative(self, page: Page, after: str) -> Page:
        """Dropping keys up to `after` also drops the root's own marker, which has no name in the tree."""
        cut = len(self._base)
        return Page(
            [StoredObject(o.key[cut:], o.size, o.version, o.mtime_ns) for o in page.objects if o.key > after],
            [prefix[cut:] for prefix in page.prefixes],
            [LeftOut(left.key[cut:], left.reason) for left in page.left_out],
        )

    async def stat(self, key: str) -> StoredObject | None:
        if not self._may_exist(key):
            return None
        found = await self._ask("stat", partial(self._store.stat, self._base + key))
        return found and StoredObject(key, found.size, found.version, found.mtime_ns)

    async def is_dir(self, prefix: str) -> bool:
        if not prefix:
            return True
        if self._only is not None or not self._may_be_dir(prefix):
            return False
        try:
            return await self._ask("list", partial(self._store.is_dir, self._base + prefix))
        except NotFound:
            if self._store.has_folders:
                return False
            raise

    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes | bytearray:
        if not (0 <= offset <= offset + length <= stored.size and self._may_exist(stored.key)):
            raise BadInput(f"{self.identity}: {stored.key!r} has no {length} bytes at offset {offset}")
        if not length:
            return b""
        whole = StoredObject(self._base + stored.key, stored.size, stored.version, stored.mtime_ns)
        return await self._ask("read", partial(self._store.read, whole, offset, length))

    def writer(self, key: str) -> Writer | None:
        if not self._writable or not self._store.writer:
            return None
        return Writer(self._store.writer, self._ask, self._base)

    async def close(self) -> None:
        await self._store.close()

    def _may_be_dir(self, prefix: str) -> bool:
        return not self._store.has_folders or (prefix.endswith("/") and self._may_exist(prefix[:-1]))

    def _may_exist(self, key: str) -> bool:
        if self._only is not None:
            return key == self._only
        if self._store.has_folders:  # where keys are paths, these would lead elsewhere, even out of the root
            return "\0" not in key and {"", ".", ".."}.isdisjoint(key.split("/"))
        return bool(key)

    async def _ask(self, kind_of_request: str, attempt: Callable[[], Awaitable[T]], patience: float | None = None) -> T:
        self.requests[kind_of_request] += 1
        try:
            return await retry(attempt, patience or PATIENCE)
        except StokerError as error:
            kind, message = type(error), str(error)
        except (ValueError, LookupError) as error:
            kind, message = StokerError, f"cannot make sense of the store's answer: {error!r}"
        # Stores and SDKs quote requests in their errors. Raising out here leaves the original out of tracebacks.
        for secret in self._secrets:
            message = message.replace(secret, "***")
        raise kind(f"{self.identity}: {' '.join(message.splitlines())[:400]}")
