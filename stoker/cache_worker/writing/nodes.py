"""The nodes of one writable mount. A node stays the same through writes and renames, as open files and locks need."""

import asyncio
import errno
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.api.errors import Refusal
from stoker.api.objects import Details, File, StoredObject
from stoker.cache_worker.writing.journal import Journal
from stoker.cache_worker.writing.record import Place, Record
from stoker.catalog.names import object_id
from stoker.protocol.write_messages import ROOT, Attributes

if TYPE_CHECKING:
    from stoker.cache_worker.writing.draft import Draft

MAX_NODES = 500_000
DIRECTORY_MODE, FILE_MODE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644
_UNCOUNTED = 2**62


class Node:
    __slots__ = ("content", "draft", "lookups", "naming", "record")

    def __init__(self, record: Record, lookups: int = 0) -> None:
        self.record, self.lookups = record, lookups
        self.draft: Draft | None = None
        self.content = asyncio.Lock()
        """Held to change its bytes, and throughout publishing them. It comes before any other lock."""
        self.naming = asyncio.Lock()
        """Held to change its path, details or version. A long upload takes it only for its last step."""

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.record.mode)

    @property
    def is_written(self) -> bool:
        """While it is, this mount shows it under its name, whatever the store has."""
        return self.record.dirty or any(self.record.handles.values())

    @property
    def size(self) -> int:
        base = self.record.base
        return self.draft.size if self.draft else base.size if base and not self.is_directory else 0

    @property
    def file(self) -> File:
        assert self.record.base
        return file_of(self.record.base)

    @property
    def details(self) -> Details:
        return Details(self.record.mode, self.record.mtime_ns if self.record.keeps_mtime else None)

    def attributes(self) -> Attributes:
        record = self.record
        return Attributes(record.id, record.mode, self.size, record.mtime_ns, int(record.place != Place.REMOVED))

    def told(self) -> Attributes:
        self.lookups += 1
        return self.attributes()


def file_of(stored: StoredObject) -> File:
    return File(object_id(stored), stored)


class Nodes:
    def __init__(self, folder: Path) -> None:
        self.journal = Journal(folder, lambda: (node.record for node in self._by_id.values()))
        # Counting each look-up on disk would cost more than keeping these until the mount ends.
        self._by_id = {record.id: Node(record, _UNCOUNTED) for record in self.journal.read()}
        self._by_id.setdefault(ROOT, Node(Record(ROOT, "", DIRECTORY_MODE, time.time_ns()), _UNCOUNTED))
        self._by_path = {node.record.path: node for node in self if node.record.place == Place.NAMED}
        self.drafted: set[Node] = set()
        # From a random start, so that an id of a forgotten mount means nothing here.
        self._last_id = max(*self._by_id, ROOT + secrets.randbits(52))
        self.journal.rewrite()

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self._by_id.values()))

    def __getitem__(self, node_id: int) -> Node:
        if node_id not in self._by_id:
            raise Refusal(errno.ESTALE)
        return self._by_id[node_id]

    def at(self, path: str) -> Node | None:
        return self._by_path.get(path)

    def unpublished(self, prefix: str) -> list[Node]:
        """The files below a directory that the store may lack."""
        return [
            node
            for node in self.drafted
            if node.record.dirty and node.record.place == Place.NAMED and node.record.path.startswith(prefix)
        ]

    def add(self, path: str, mode: int, mtime_ns: int) -> Node:
        """The caller completes its record, and saves it."""
        if len(self._by_id) >= MAX_NODES:
            raise Refusal(errno.ENFILE)
        self._last_id += 1
        node = self._by_id[self._last_id] = Node(Record(self._last_id, path, mode, mtime_ns))
        self.name(node, path)
        return node

    def name(self, node: Node, path: str) -> None:
        if self.at(node.record.path) is node:
            del self._by_path[node.record.path]
        if other := self.at(path):
            self.unname(other, Place.SUPERSEDED)
        node.record.path, node.record.place, self._by_path[path] = path, Place.NAMED, node

    def unname(self, node: Node, place: Place) -> None:
        if self.at(node.record.path) is node:
            del self._by_path[node.record.path]
        node.record.place = place
        self.save(node)

    def save(self, node: Node) -> None:
        if node.record.id in self._by_id:
            self.journal.append(node.record)

    def disown(self, node: Node) -> None:
        """Its unpublished bytes are lost. Whoever still has it open gets ESTALE, from the close too."""
        node.lookups, node.record.handles = 0, {}
        self.drop_if_unused(node)

    def drop_if_unused(self, node: Node) -> None:
        record = node.record
        if node.lookups <= 0 and not (record.handles or node.draft) and record.id in self._by_id:
            del self._by_id[record.id]
            if self.at(record.path) is node:
                del self._by_path[record.path]
            self.journal.append(record.id)
