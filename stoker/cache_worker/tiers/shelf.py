"""One dataset's cache files in one tier.

A file's key is its object's id, followed for a block file by the block's number. The directory is the only record:
the ledger is rebuilt from it at start.
"""

import asyncio
import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from stoker.api.quantities import KIB
from stoker.cache_worker.tiers.eviction import Ledger, Standing, Totals, charge
from stoker.cache_worker.tiers.payload import Payload
from stoker.cache_worker.tiers.sparse import SUFFIX, SparseFile
from stoker.cache_worker.tiers.unlinked import Unlinked
from stoker.protocol.cache_files import OBJECTS, SNAPSHOTS, block_name, object_name
from stoker.protocol.descriptor import Descriptor

DIRECTORY_OVERHEAD = 96 * KIB
_FILE_NAME = re.compile(rf"([0-9a-f]{{32}})(?:\.(\d{{1,9}})|(\.\d+\.[0-9a-f]+\.{SUFFIX}))?")


def block_key(object_id: bytes, block: int) -> bytes:
    return object_id + block.to_bytes(4)


class _Found(NamedTuple):
    key: bytes
    size: int
    sparse: SparseFile | None


class Shelf(Ledger):
    def __init__(self, home: Path, tier_totals: Totals, unlinked: Unlinked) -> None:
        super().__init__(tier_totals)
        self.home = home
        self.directory = str(home / "shared")
        """What servers may see."""
        self.sparse: dict[bytes, SparseFile] = {}
        self.block_files: Counter[bytes] = Counter()
        self.on_evict: Callable[[bytes], None] = lambda _: None
        self._unlinked = unlinked
        self.make_directories()

    def make_directories(self) -> None:
        for name in (SNAPSHOTS, *(f"{OBJECTS}/{digit:x}" for digit in range(16))):
            os.makedirs(f"{self.directory}/{name}", exist_ok=True)

    async def load(self, doubtful_since: int | None) -> None:
        for digit in range(16):
            for key, size, sparse in await asyncio.to_thread(self._survey, f"{OBJECTS}/{digit:x}", doubtful_since):
                if self.standing(key) is not None:  # both whole and sparse, which only a crash leaves
                    self.evict(key, Standing.OBSOLETE)
                self._enter(key, size, Standing.OBSOLETE, sparse)

    def name(self, key: bytes) -> str:
        if len(key) > 16:
            return block_name(key[:16], int.from_bytes(key[16:]))
        return self.sparse[key].name if key in self.sparse else object_name(key)

    def holds(self, key: bytes) -> bool:
        """Asks the disk as well as the ledger, and corrects the ledger."""
        standing = self.standing(key)
        if standing is None:
            return False
        with contextlib.suppress(OSError):
            size = os.stat(f"{self.directory}/{self.name(key)}").st_size
            if key in self.sparse or size == self.queues[standing][key]:
                return True
        self.evict(key, standing)
        return False

    async def write(self, key: bytes, payload: Payload, size: int, standing: Standing) -> None:
        path = f"{self.directory}/{self.name(key)}"
        temporary = f"{path}.tmp"
        try:
            # Closed before it can be evicted, or it would count as held.
            await payload.write(Descriptor(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)), 0)
            os.rename(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        self._enter(key, size, standing, None)

    def link(self, key: bytes, path: str, size: int, standing: Standing) -> None:
        os.link(path, f"{self.directory}/{self.name(key)}")
        self._enter(key, size, standing, None)

    def rename(self, key: bytes, new_key: bytes, standing: Standing) -> None:
        os.rename(f"{self.directory}/{self.name(key)}", f"{self.directory}/{self.name(new_key)}")
        self._enter(new_key, self.queues[standing][key], standing, None)
        self.evict(key, standing)

    def begin_sparse(self, object_id: bytes, size: int, standing: Standing) -> None:
        self._enter(object_id, size, standing, SparseFile.create(self.directory, object_id, size))

    async def write_sparse(self, object_id: bytes, block: int, payload: Payload) -> None:
        sparse = self.sparse[object_id]
        await sparse.write(self.directory, block, payload)
        self.changes += 1
        if not sparse.missing and self.sparse.get(object_id) is sparse:
            sparse.finish(self.directory, object_id)
            del self.sparse[object_id]

    def evict(self, key: bytes, standing: Standing) -> None:
        path = f"{self.directory}/{self.name(key)}"
        self._unlinked.unlink(path, charge(self.queues[standing][key]))
        self.remove(key, standing)
        self.sparse.pop(key, None)
        if len(key) > 16:
            self.block_files[key[:16]] -= 1
            if not self.block_files[key[:16]]:
                del self.block_files[key[:16]]
        self.on_evict(key[:16])

    def _enter(self, key: bytes, size: int, standing: Standing, sparse: SparseFile | None) -> None:
        self.add(key, size, standing)
        if sparse:
            self.sparse[key] = sparse
        if len(key) > 16:
            self.block_files[key[:16]] += 1

    def _survey(self, folder: str, doubtful_since: int | None) -> list[_Found]:
        """What is usable in one folder. The rest is what a crash left, and is removed."""
        found = []
        with os.scandir(f"{self.directory}/{folder}") as entries:
            for entry in entries:
                stat, match = entry.stat(), _FILE_NAME.fullmatch(entry.name)
                if match and (doubtful_since is None or stat.st_ctime_ns < doubtful_since):
                    key = bytes.fromhex(match[1])
                    if not match[3]:
                        found.append(_Found(block_key(key, int(match[2])) if match[2] else key, stat.st_size, None))
                        continue
                    if sparse := SparseFile.reopen(self.directory, f"{folder}/{entry.name}"):
                        found.append(_Found(key, sparse.size, sparse))
                        continue
                os.unlink(entry.path)
        return found
