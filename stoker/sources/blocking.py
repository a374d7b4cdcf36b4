"""Stores whose calls block, run on threads."""

import asyncio
import errno
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

from stoker.api.errors import AccessDenied, NotFound, StokerError, Unavailable
from stoker.api.objects import LeftOut, StoredObject
from stoker.sources.base import Page
from stoker.sources.store import Query, Store, gone

T = TypeVar("T")
Item = StoredObject | LeftOut | str
"""One entry of a folder. A string is a prefix."""

THREADS = 32
"""A network file system needs many calls in flight. A pool per store keeps a hung one from stalling the others."""


def to_page(items: list[Item]) -> Page:
    return Page(
        [item for item in items if isinstance(item, StoredObject)],
        [item for item in items if isinstance(item, str)],
        [item for item in items if isinstance(item, LeftOut)],
    )


class BlockingStore(Store):
    has_folders = True

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "source")

    @abstractmethod
    def _scan(self, prefix: str) -> Iterator[Item]: ...

    @abstractmethod
    def _look_up(self, key: str) -> Item: ...

    @abstractmethod
    def _read(self, stored: StoredObject, offset: int, length: int) -> bytes: ...

    async def list_page(self, query: Query) -> tuple[Page, Any]:
        number, items = query.cursor or (0, self._scan(query.prefix))
        try:
            batch = await self._run(lambda: list(islice(items, query.limit)))
        except Unavailable as error:
            # An iterator that failed is finished: asking it again would end the listing early.
            raise (StokerError if query.cursor else Unavailable)(str(error)) from None
        return to_page(batch), (number + 1, items) if len(batch) == query.limit else None

    async def stat(self, key: str) -> StoredObject | None:
        try:
            item = await self._run(lambda: self._look_up(key))
        except NotFound:
            return None
        return item if isinstance(item, StoredObject) else None

    async def is_dir(self, prefix: str) -> bool:
        return isinstance(await self._run(lambda: self._look_up(prefix[:-1])), str)

    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes:
        try:
            data = await self._run(lambda: self._read(stored, offset, length))
        except NotFound:
            raise gone(stored) from None
        if len(data) != length:
            raise Unavailable(f"got {len(data)} bytes of {stored.key!r} instead of {length}")
        return data

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except StokerError:
            raise
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise NotFound("no such folder or file") from None
        except PermissionError:
            raise AccessDenied("permission denied") from None
        except OSError as error:
            if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
                raise NotFound("no such folder or file") from None
            raise Unavailable(error.strerror or str(error) or type(error).__name__) from None
        except Exception as error:  # an fsspec back end can raise anything
            raise StokerError(f"{type(error).__name__}: {error}") from None
