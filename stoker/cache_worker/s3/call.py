"""One request, once it is known who asks and for what."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from aiohttp import web

from stoker.api.errors import NotFound
from stoker.api.objects import Details, File, StoredObject
from stoker.cache_worker.activity import Books
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.s3.documents import S3Error, invalid
from stoker.cache_worker.s3.signatures import Signed
from stoker.cache_worker.snapshots.live import LiveNames
from stoker.cache_worker.snapshots.snapshot import Snapshot
from stoker.cache_worker.writing.nodes import file_of
from stoker.catalog.names import directory_id, is_path
from stoker.protocol.status import Cause
from stoker.protocol.worker_messages import LIVE
from stoker.sources.merged import own_version
from stoker.sources.writer import Writer
from stoker.sources.writing import UNFINISHED

_OF_S3 = re.compile(r"[0-9a-f]{32}(-\d+)?")


@dataclass
class Call:
    request: web.BaseRequest
    signed: Signed
    dataset: Dataset
    bucket: str
    snapshot: str
    """What follows a dot in the bucket's name; empty for the newest."""
    key: str
    query: dict[str, str]
    worker_secret: str = field(repr=False)

    @cached_property
    def books(self) -> Books:
        return self.dataset.books(self.signed.key.dataset)

    @contextlib.contextmanager
    def waiting(self, cause: Cause) -> Iterator[None]:
        (stopwatch := self.books.without_mount[cause]).begin()
        try:
            yield
        finally:
            stopwatch.end()

    async def names(self, job: str = "") -> Snapshot | LiveNames:
        """What a mount made now would show. Unlike a mount, a request asks the leader only if it must."""
        dataset, config = self.dataset, self.dataset.config
        dataset.note_use()
        if self.snapshot == LIVE or (not self.snapshot and (config.consistency == "Live" or config.writable)):
            return dataset.live
        known = dataset.series.snapshots.get(self.snapshot) if self.snapshot else dataset.series.current
        if known and not job:
            dataset.series.use(known)
            known.start()
            return known
        try:
            with self.waiting("names"):
                return await dataset.names(self.snapshot, job)
        except NotFound as error:
            if self.snapshot:
                raise S3Error(404, "NoSuchBucket", str(error)) from None
            raise

    async def find(self, key: str) -> tuple[File, Details]:
        """A directory is an empty object under its name and a slash."""
        names, path = await self.names(), key.removesuffix("/")
        if is_path(path):
            is_at_hand = isinstance(names, Snapshot) and names.sealed.is_set()
            with contextlib.nullcontext() if is_at_hand else self.waiting("names"):
                if found := await (self._in_store(key) if self._asks_the_store(names) else _in_tree(names, key)):
                    return found
        raise S3Error(404, "NoSuchKey", f"there is no key {key!r}")

    def etag(self, file: File) -> str:
        """Writers compare it with the MD5 of what they sent, so for them it is the store's own, if that has the form.
        Otherwise it looks like a multipart upload's, which no client takes for a checksum."""
        if self.dataset.config.writable and not self.snapshot and _OF_S3.fullmatch(own := own_version(file.stored)):
            return f'"{own}"'
        return opaque_etag(file.id)

    def expect_a_file(self) -> None:
        if self.key.endswith("/"):
            raise invalid("a key that ends in / is a directory, and cannot hold bytes")

    async def writer(self, key: str) -> Writer:
        config = self.dataset.config
        if self.snapshot or not config.writable or self.signed.key.dataset != config.name:
            raise S3Error(403, "AccessDenied", f"{self.bucket} is read-only")
        if not is_path(key.removesuffix("/")) or UNFINISHED in key:
            raise invalid(f"{key[:200]!r} cannot be a file's path, so a mount could not show it")
        self.dataset.note_use()
        return await self.dataset.writing.writer(key)

    def _asks_the_store(self, names: Snapshot | LiveNames) -> bool:
        """Every time, as S3's clients expect to read what anyone has just written."""
        return names is self.dataset.live and self.dataset.config.writable

    async def _in_store(self, key: str) -> tuple[File, Details] | None:
        source = await self.dataset.link.get()
        if key.endswith("/"):
            return (marker(key), Details()) if await source.is_dir(key) else None
        if writer := source.writer(key):
            head = await writer.head(key)
            return head and (file_of(head.stored), head.details)
        stored = await source.stat(key)
        return (file_of(stored), Details()) if stored else None


async def _in_tree(names: Snapshot | LiveNames, key: str) -> tuple[File, Details] | None:
    if key.endswith("/"):
        entry = await names.lookup(key[:-1])
        return (marker(key), Details()) if entry and entry.is_dir else None
    file = await names.file(key)
    return (file, Details()) if file else None


def marker(key: str) -> File:
    return File(directory_id(key), StoredObject(key, 0, "", 0))


def opaque_etag(file_id: bytes) -> str:
    return f'"{file_id.hex()}-1"'
