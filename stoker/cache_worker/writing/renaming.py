"""Renaming, which a store can only do by copying and then deleting.

Nothing is deleted before all is copied, so an interruption leaves some things twice and nothing lost. A draft is never
published by a rename: it only changes where its close will put it.
"""

import asyncio
import contextlib
import errno
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from stoker.api.errors import Refusal, VersionGone
from stoker.api.objects import StoredObject
from stoker.cache_worker.writing.changes import Changes
from stoker.cache_worker.writing.drafts import Drafts
from stoker.cache_worker.writing.names import path_in
from stoker.cache_worker.writing.nodes import Node, Nodes, file_of
from stoker.cache_worker.writing.record import Place
from stoker.cache_worker.writing.setting import Setting
from stoker.cache_worker.writing.turns import Turns
from stoker.protocol.write_messages import Rename
from stoker.sources.writer import Writer

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_OBJECTS = 10_000
_AT_ONCE = 32


class Renaming:
    def __init__(self, setting: Setting, nodes: Nodes, drafts: Drafts, changes: Changes, turns: Turns) -> None:
        self._setting, self._nodes = setting, nodes
        self._drafts, self._changes, self._turns = drafts, changes, turns

    async def rename(self, request: Rename) -> None:
        parent, new_parent = self._nodes[request.parent], self._nodes[request.new_parent]
        done = self._nodes.at(path_in(new_parent, request.new_name))
        is_repeated = done and done.record.request == request.request
        node = done if is_repeated else self._nodes.at(path_in(parent, request.name))
        if not node:
            raise Refusal(errno.ESTALE)
        async with self._turns.alone() if node.is_directory else self._turns.shared():
            old, new = path_in(parent, request.name), path_in(new_parent, request.new_name)
            writer = await self._setting.writer(old)
            if (await self._setting.writer(new)).prefix != writer.prefix:
                raise Refusal(errno.EXDEV)
            if old == new or new.startswith(f"{old}/"):
                raise Refusal(errno.EINVAL)
            if parent is not new_parent:
                await self._changes.keep_directory(parent, writer)
            await (self._directory if node.is_directory else self._file)(node, old, new, writer, request)
        self._setting.live.doubt(old)

    async def _file(self, node: Node, old: str, new: str, writer: Writer, request: Rename) -> None:
        replaced = self._nodes.at(new)
        async with contextlib.AsyncExitStack() as held:
            for each in sorted({node, replaced or node}, key=lambda each: each.record.id):
                await held.enter_async_context(each.naming)
            if replaced is not node:
                if self._nodes.at(old) is not node:
                    raise Refusal(errno.ESTALE)
                if replaced:
                    await self._changes.preserve(replaced)
                copy = await self._copy_of(node, new, writer)
                if replaced:
                    await self._changes.removed(replaced)
                self._drafts.start_over(node)
                self._nodes.name(node, new)
                node.record.request = request.request
                if copy:
                    self._changes.moved(node, copy)
                await self._changes.saved(node)
            await writer.delete(old)

    async def _copy_of(self, node: Node, new: str, writer: Writer) -> StoredObject | None:
        if not node.record.base:
            return None
        try:
            return await writer.copy(node.record.base, new, node.details)
        except VersionGone:
            if not node.record.dirty:
                raise
        await self._drafts.of(node).stand_alone()
        return None

    async def _directory(self, node: Node, old: str, new: str, writer: Writer, request: Rename) -> None:
        if not request.again and await self._changes.has_entries(new):
            raise Refusal(errno.ENOTEMPTY)
        objects, folders = await self._contents(old)
        if not all(writer.fits(new + key[len(old) :]) for key in (*(each.key for each in objects), *folders)):
            raise Refusal(errno.ENAMETOOLONG)
        if node.record.path == old:
            copies = await self._copy_all(objects, folders, old, new, writer, request.again)
            if replaced := self._nodes.at(new):
                await self._changes.removed(replaced)
            # Last, as it says that all are moved.
            for each in [*(each for each in self._nodes if each.record.path.startswith(f"{old}/")), node]:
                self._follow(each, new + each.record.path[len(old) :], copies, request)
            await self._nodes.journal.sync()
            for stored, copy in copies.values():
                self._setting.keeping.copied(file_of(stored), file_of(copy))
            await self._setting.keeping.hand_on(*(file_of(copy) for _, copy in copies.values()))
        await _each(objects, lambda stored: writer.delete(stored.key))
        for level in _by_depth(folders)[::-1]:
            await _each(level, writer.delete)
        self._setting.live.doubt_everything()

    async def _contents(self, path: str) -> tuple[list[StoredObject], list[str]]:
        """The objects below a directory; and its folders, itself first, whether or not they have markers."""
        source, objects, folders = await self._setting.link.get(), list[StoredObject](), [f"{path}/"]

        async def read(prefix: str) -> None:
            async with contextlib.aclosing(source.list_dir(prefix)) as pages:
                async for page in pages:
                    objects.extend(stored for stored in page.objects if stored.key != prefix)
                    folders.extend(page.prefixes)
                    if page.left_out or len(objects) + len(folders) > MAX_OBJECTS:
                        log.warning("%s is not renamed: it has over %d objects, or unreadable ones", path, MAX_OBJECTS)
                        raise Refusal(errno.EXDEV)

        listed = 0
        while level := folders[listed:]:
            listed += len(level)
            await _each(level, read)
        return objects, folders

    async def _copy_all(
        self, objects: list[StoredObject], folders: list[str], old: str, new: str, writer: Writer, again: bool
    ) -> dict[str, tuple[StoredObject, StoredObject]]:
        """Each object with its copy, by its old key."""
        copies = {}

        async def copy_marker(key: str) -> None:
            if head := await writer.head(key):
                await writer.put(new + key[len(old) :], b"", head.details)

        async def copy(stored: StoredObject) -> None:
            key = new + stored.key[len(old) :]
            # The destination was empty, so what is there now is an earlier try's copy, or was written since.
            if again and (there := await writer.head(key)):
                copies[stored.key] = stored, there.stored
            elif head := await writer.head(stored.key):
                copies[stored.key] = head.stored, await writer.copy(head.stored, key, head.details)

        for level in _by_depth(folders):
            await _each(level, copy_marker)
        await _each(objects, copy)
        return copies

    def _follow(
        self, node: Node, path: str, copies: dict[str, tuple[StoredObject, StoredObject]], request: Rename
    ) -> None:
        record = node.record
        if record.place != Place.NAMED:
            return
        if record.base and not node.is_directory:
            stored, copy = copies.get(record.path, (None, None))
            if stored and stored.version == record.base.version:
                record.base = copy
        self._drafts.start_over(node)
        self._nodes.name(node, path)
        record.request = request.request
        self._nodes.save(node)


def _by_depth(folders: list[str]) -> list[list[str]]:
    return [[each for each in folders if each.count("/") == depth] for depth in sorted({f.count("/") for f in folders})]


async def _each(items: Iterable[T], work: Callable[[T], Awaitable[None]]) -> None:
    """After a failure it starts no more, and raises it once the others have ended."""
    waiting, failures = iter(items), list[BaseException]()

    async def run() -> None:
        for item in waiting:
            try:
                await work(item)
            except Exception as error:
                failures.append(error)
            if failures:
                return

    await asyncio.gather(*(run() for _ in range(_AT_ONCE)))
    if failures:
        raise failures[0]
