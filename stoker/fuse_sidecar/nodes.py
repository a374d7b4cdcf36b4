"""What each node id means: a hash table of the files and directories that the kernel knows, in the state file.

A node id is the word index of its record, so resolving one is a read and a new server has nothing to rebuild.
"""

from collections.abc import Iterator
from itertools import chain
from struct import Struct
from typing import NamedTuple

from stoker.api.objects import DIRECTORY, Entry
from stoker.catalog.names import directory_id
from stoker.fuse_sidecar.state_file import (
    BUCKETS,
    BUCKETS_AT,
    FREE_LISTS_AT,
    NODE_COUNT_AT,
    NODES_AT,
    NODES_END_AT,
    StateFile,
)

ROOT = 1
_NEXT, _LOOKUPS, _BACKING, _LENGTH = range(4)  # words of a record
_RECORD = Struct("<IIIIqq16s")  # those four, size, modification time and object id; the path follows
_SIZE = 2  # in longs
_ID_AT = _RECORD.size - 16
_UNIT = 32
_MANY = 2**32 - 1
_STRIDE = 512


class Node(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    id: bytes


class Nodes:
    def __init__(self, state: StateFile, root_mtime_ns: int) -> None:
        self._memory, self._words, self._longs = state.memory, state.words, state.longs
        self._root = Node("", DIRECTORY, root_mtime_ns, directory_id(""))

    def __getitem__(self, node_id: int) -> Node:
        if node_id == ROOT:
            return self._root
        _, _, _, length, size, mtime_ns, object_id = _RECORD.unpack_from(self._memory, node_id * 4)
        start = node_id * 4 + _RECORD.size
        return Node(self._memory[start : start + length].decode(), size, mtime_ns, object_id)

    @property
    def count(self) -> int:
        """A kill can leave it one off."""
        return self._words[NODE_COUNT_AT]

    def size(self, node_id: int) -> int:
        return self._longs[node_id // 2 + _SIZE]

    def object_id(self, node_id: int) -> bytes:
        start = node_id * 4 + _ID_AT
        return self._memory[start : start + 16]

    def find(self, object_id: bytes) -> int:
        """The node of this object, or 0."""
        node_id = self._words[_bucket(object_id)]
        while node_id and self.object_id(node_id) != object_id:
            node_id = self._words[node_id + _NEXT]
        return node_id

    def remember(self, prefix: str, entry: Entry) -> int:
        """The node for an entry of the directory at `prefix`, which the kernel is about to be told of once more."""
        words = self._words
        if node_id := self.find(entry.id):
            words[node_id + _LOOKUPS] = min(words[node_id + _LOOKUPS] + 1, _MANY)
            return node_id
        path, bucket = (prefix + entry.name).encode(), _bucket(entry.id)
        record = _RECORD.pack(words[bucket], 1, 0, len(path), entry.size, entry.mtime_ns, entry.id) + path
        units = _units(len(path))
        if node_id := words[FREE_LISTS_AT + units]:
            words[FREE_LISTS_AT + units] = words[node_id + _NEXT]
        else:
            node_id = words[NODES_END_AT]
            words[NODES_END_AT] = node_id + units * _UNIT // 4
        self._memory[node_id * 4 : node_id * 4 + len(record)] = record
        words[bucket] = node_id
        words[NODE_COUNT_AT] += 1
        return node_id

    def forget(self, node_id: int, lookups: int) -> int:
        """If this frees the node, returns its backing id for the caller to release; otherwise 0."""
        words = self._words
        if node_id <= ROOT or words[node_id + _LOOKUPS] == _MANY:
            return 0
        if words[node_id + _LOOKUPS] > lookups:
            words[node_id + _LOOKUPS] -= lookups
            return 0
        backing_id = self.backing(node_id)
        self.set_backing(node_id, 0)
        link = _bucket(self.object_id(node_id))
        while words[link] != node_id:
            link = words[link] + _NEXT
        words[link] = words[node_id + _NEXT]
        free_list = FREE_LISTS_AT + _units(words[node_id + _LENGTH])
        words[node_id + _NEXT] = words[free_list]
        words[free_list] = node_id
        words[NODE_COUNT_AT] = max(words[NODE_COUNT_AT] - 1, 0)
        return backing_id

    def backing(self, node_id: int) -> int:
        """The passthrough registration kept for this node's next open, or 0."""
        return self._words[node_id + _BACKING]

    def set_backing(self, node_id: int, backing_id: int) -> None:
        self._words[node_id + _BACKING] = backing_id

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[list[int]]:
        """The table may change between one and the next."""
        stride = _STRIDE if self.count > BUCKETS // _STRIDE else BUCKETS // 16
        for start in range(BUCKETS_AT, BUCKETS_AT + BUCKETS * (self._words[NODES_END_AT] != NODES_AT), stride):
            batch = []
            for node_id in filter(None, self._words[start : start + stride]):
                while node_id:
                    batch.append(node_id)
                    node_id = self._words[node_id + _NEXT]
            yield batch


def _bucket(object_id: bytes) -> int:
    return BUCKETS_AT + int.from_bytes(object_id[:4]) % BUCKETS


def _units(path_length: int) -> int:
    return -(-(_RECORD.size + path_length) // _UNIT)
