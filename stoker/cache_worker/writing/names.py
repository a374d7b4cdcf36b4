"""Looking up and listing the names of a writable mount. Both ask the store every time, which is close-to-open."""

import asyncio
import contextlib
import errno
import stat
import time

from stoker.api.errors import Refusal
from stoker.api.objects import Details
from stoker.cache_worker.writing.nodes import DIRECTORY_MODE, FILE_MODE, Node, Nodes
from stoker.cache_worker.writing.record import Place
from stoker.cache_worker.writing.setting import Setting
from stoker.catalog.names import MAX_PATH, objection, prefix_of
from stoker.protocol.worker_messages import LISTING_PAGE
from stoker.protocol.write_messages import ROOT, Child
from stoker.sources.writing import Head

MAX_LISTINGS = 256
"""Open directories whose listing is kept. One that falls out is listed again."""


def path_in(parent: Node, name: str) -> str:
    if parent.record.place != Place.NAMED:
        raise Refusal(errno.ESTALE if parent.record.place == Place.SUPERSEDED else errno.ENOENT)
    prefix = prefix_of(parent.record.path)
    if "/" in name or not parent.is_directory or objection(prefix, name):
        raise Refusal(errno.ENAMETOOLONG if len((prefix + name).encode()) > 255 else errno.EINVAL)
    return prefix + name


class Names:
    def __init__(self, setting: Setting, nodes: Nodes) -> None:
        self._setting, self._nodes = setting, nodes
        self._listings: dict[int, list[Child]] = {}

    async def find(self, path: str) -> Node | None:
        while True:
            known = self._nodes.at(path)
            if known and known.is_written:
                return known
            before = known and (known.record.base, known.details)
            is_directory, head = await self._ask(path, known)
            # This mount may have changed it meanwhile.
            if self._nodes.at(path) is known and not (known and known.is_written):
                if known and known.naming.locked():
                    async with known.naming:
                        continue
                if before == (known and (known.record.base, known.details)):
                    return self._settle(path, known, is_directory, head)

    async def page(self, directory: Node, handle: int, position: int) -> list[Child]:
        children = self._listings.pop(handle, None)
        if children is None or not position:
            children = await self.children(directory)
        if page := children[position : position + LISTING_PAGE]:
            self._listings[handle] = children
            if len(self._listings) > MAX_LISTINGS:
                del self._listings[next(iter(self._listings))]
        return page

    def close_listing(self, handle: int) -> None:
        self._listings.pop(handle, None)

    async def children(self, directory: Node) -> list[Child]:
        prefix, source = prefix_of(directory.record.path), await self._setting.link.get()
        # Taken first, or a file that is published during the listing could be in neither.
        unpublished = [(node, node.record.path) for node in self._nodes.unpublished(prefix)]
        kinds: dict[str, int] = {}
        async with contextlib.aclosing(source.list_dir(prefix)) as pages:
            async for page in pages:
                for stored in page.objects:
                    kinds.setdefault(stored.key[len(prefix) :], 0 if 0 < stored.size <= MAX_PATH else stat.S_IFREG)
                kinds.update((below[len(prefix) : -1], stat.S_IFDIR) for below in page.prefixes)
        for node, path in unpublished:
            if self._nodes.at(path) is node:
                name, slash, _ = path[len(prefix) :].partition("/")
                kinds[name] = stat.S_IFDIR if slash else stat.S_IFREG
        if not kinds and directory.record.id != ROOT and not await self._is_directory(directory.record.path):
            raise Refusal(errno.ENOENT)
        return [Child(name, kinds[name]) for name in sorted(kinds) if not objection(prefix, name)]

    async def head(self, key: str) -> Head | None:
        source = await self._setting.link.get()
        if writer := source.writer(key):
            return await writer.head(key) if key != writer.prefix else None
        stored = None if key.endswith("/") else await source.stat(key)
        return Head(stored, Details()) if stored else None

    async def _is_directory(self, path: str) -> bool:
        source = await self._setting.link.get()
        writer = source.writer(f"{path}/")
        if writer and not writer.fits(f"{path}/"):
            return False
        return bool(self._nodes.unpublished(f"{path}/")) or await source.is_dir(f"{path}/")

    async def _ask(self, path: str, known: Node | None) -> tuple[bool, Head | None]:
        """Whether it is a directory, and its object or marker. What it was last time is tried first, alone."""
        if known and (head := await self.head(f"{path}/" if known.is_directory else path)):
            return known.is_directory, head
        is_directory, head = await asyncio.gather(self._is_directory(path), self.head(path))
        return is_directory, await self.head(f"{path}/") if is_directory else head

    def _settle(self, path: str, known: Node | None, is_directory: bool, head: Head | None) -> Node | None:
        mode = _mode(is_directory, head)
        if known and not (is_directory if known.is_directory else _is_version(known, head) and not is_directory):
            self._nodes.unname(known, Place.SUPERSEDED)
            known = None
        if not is_directory and not head:
            return None
        node = known or self._nodes.add(path, mode, head.stored.mtime_ns if head else time.time_ns())
        record, mtime_ns = node.record, head.details.mtime_ns if head else None
        if not known or (head and node.details != Details(mode, mtime_ns)) or bool(record.base) != bool(head):
            record.mode, record.keeps_mtime = mode, mtime_ns is not None
            record.mtime_ns = record.mtime_ns if mtime_ns is None else mtime_ns
            record.base = head.stored if head else None
            self._nodes.save(node)
        return node


def _is_version(node: Node, head: Head | None) -> bool:
    base = node.record.base
    if not base or not head or stat.S_IFMT(_mode(False, head)) != stat.S_IFMT(node.record.mode):
        return False
    return (base.version, base.size) == (head.stored.version, head.stored.size)


def _mode(is_directory: bool, head: Head | None) -> int:
    mode = head.details.mode if head else 0
    if is_directory:
        return stat.S_IFDIR | stat.S_IMODE(mode) if mode else DIRECTORY_MODE
    if head and stat.S_ISLNK(mode) and 0 < head.stored.size <= MAX_PATH:
        return stat.S_IFLNK | 0o777
    return stat.S_IFREG | stat.S_IMODE(mode) if mode else FILE_MODE
