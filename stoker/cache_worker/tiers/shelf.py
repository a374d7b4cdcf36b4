"""One dataset's cache files in one tier.

A file's key is its object's id, followed for a block file by the block's number. The directory is the only record:
the ledger is rebuilt from it at start.
"""

import asyncio
import contextlib
import errno
import os
import re
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from stoker.api.quantities import KIB
from stoker.cache_worker.pacing import paced
from stoker.cache_worker.tiers import verifying
from stoker.cache_worker.tiers.durability import Past
from stoker.cache_worker.tiers.eviction import Ledger, Standing, Totals, charge
from stoker.cache_worker.tiers.payload import Payload, write_stamped
from stoker.cache_worker.tiers.sparse import SUFFIX, SparseFile
from stoker.cache_worker.tiers.unlinked import Unlinked
from stoker.protocol import stamps
from stoker.protocol.cache_files import OBJECTS, SNAPSHOTS, block_name, object_name
from stoker.protocol.process import spawn

DIRECTORY_OVERHEAD = 96 * KIB
_BYTES_PER_NAME = 48
_FOLDERS = [f"{OBJECTS}/{digit:x}" for digit in range(16)]
_FILE_NAME = re.compile(rf"([0-9a-f]{{32}})(?:\.(\d{{1,9}})|(\.\d+\.[0-9a-f]+\.{SUFFIX}))?")

WriteMany = Callable[[dict[bytes, str]], Awaitable[None]]
"""Makes a stamped file at each object's path."""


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
        self.damaged = 0
        """Files that were found to be so, or gone."""
        self.displaced_files = self.displaced_bytes = 0
        self.suspects: list[bytes] = []
        """Written shortly before the last worker was killed."""
        self._unlinked = unlinked
        self.make_directories()

    def make_directories(self) -> None:
        """On a disk that takes none, nothing is cached."""
        with contextlib.suppress(OSError):
            self.home.mkdir(exist_ok=True)  # never its parents, which keep other users out
            for name in (SNAPSHOTS, *_FOLDERS):
                os.makedirs(f"{self.directory}/{name}", exist_ok=True)

    def has_directories(self) -> bool:
        return os.path.isdir(f"{self.directory}/{SNAPSHOTS}")

    def guess_files(self) -> int:
        """From the size of one folder, without reading it."""
        with contextlib.suppress(OSError):
            return os.stat(f"{self.directory}/{_FOLDERS[0]}").st_size * len(_FOLDERS) // _BYTES_PER_NAME
        return 0

    async def load(self, past: Past) -> None:
        for catalog in Path(self.directory, SNAPSHOTS).glob("*.db") if not past.stamped else ():
            stamps.stamp(str(catalog), stamps.PENDING)
        for folder in _FOLDERS:
            async for key, size, sparse in paced(await asyncio.to_thread(self._survey, folder, past)):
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
            stat = os.stat(f"{self.directory}/{self.name(key)}")
            if key in self.sparse or stamps.looks_whole(stat, self.queues[standing][key]):
                return True
        self.discard(key)
        return False

    def is_intact(self, key: bytes, rest: verifying.Rest) -> bool:
        """Reads the file, so call it from a thread."""
        return self._is_intact(self.name(key), self.sparse.get(key), rest)

    def discard(self, key: bytes) -> None:
        if (standing := self.standing(key)) is not None:
            self.damaged += 1
            self.evict(key, standing)

    async def write(self, key: bytes, payload: Payload, size: int, standing: Standing) -> None:
        path = f"{self.directory}/{self.name(key)}"
        temporary = f"{path}.tmp"
        try:
            await write_stamped(temporary, payload)
            os.rename(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        self._enter(key, size, standing, None)

    async def write_many(self, sizes: dict[bytes, int], write: WriteMany, is_wanted: Callable[[bytes], bool]) -> None:
        """Whole objects, to be kept. `is_wanted` is asked after the writing, just before each gets its name."""
        suffix = f".{secrets.token_hex(4)}.tmp"
        temporaries = {key: f"{self.directory}/{object_name(key)}{suffix}" for key in sizes}
        try:
            await write(temporaries)
            for key in filter(is_wanted, sizes):
                os.rename(temporaries[key], temporaries[key].removesuffix(suffix))
                del temporaries[key]
                self._enter(key, sizes[key], Standing.KEPT, None)
        finally:
            for path in temporaries.values():
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def link(self, key: bytes, path: str, size: int, standing: Standing) -> None:
        stamps.stamp(path, stamps.PENDING)
        os.link(path, f"{self.directory}/{self.name(key)}")
        self._enter(key, size, standing, None)
        spawn(asyncio.to_thread(self.is_intact, key, verifying.no_rest))  # which stamps it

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

    def displace(self, key: bytes, standing: Standing) -> None:
        """Evict to make room."""
        self.displaced_files += 1
        self.displaced_bytes += self.queues[standing][key]
        self.evict(key, standing)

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

    def _is_intact(self, name: str, sparse: SparseFile | None, rest: verifying.Rest) -> bool:
        try:
            if sparse:
                return sparse.is_intact(self.directory, rest)
            return verifying.is_intact(f"{self.directory}/{name}", rest)
        except FileNotFoundError:  # renamed or evicted meanwhile
            return True
        except OSError as error:
            return error.errno != errno.EIO

    def _survey(self, folder: str, past: Past) -> list[_Found]:
        """What is usable in one folder. The rest is what a crash left, and is removed."""
        found = []
        with contextlib.suppress(OSError), os.scandir(f"{self.directory}/{folder}") as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if usable := self._examine(folder, entry, past):
                        found.append(usable)
                    else:
                        os.unlink(entry.path)
        return found

    def _examine(self, folder: str, entry: os.DirEntry[str], past: Past) -> _Found | None:
        stat, match, sparse = entry.stat(), _FILE_NAME.fullmatch(entry.name), None
        if not match:
            return None
        is_recent = past.unsynced_since is not None and stat.st_ctime_ns >= past.unsynced_since
        if is_recent and past.rebooted and (not past.stamped or stamps.stamp_of(stat) == stamps.PENDING):
            return None  # there is nothing to check it against
        if match[3] and not (sparse := SparseFile.reopen(self.directory, f"{folder}/{entry.name}")):
            return None
        if not past.stamped and not sparse:
            stamps.stamp(entry.path, stamps.PENDING)
        elif not (sparse or stamps.stamp_of(stat) is not None) or (
            is_recent and past.rebooted and not self._is_intact(f"{folder}/{entry.name}", sparse, verifying.no_rest)
        ):
            self.damaged += 1
            return None
        key = bytes.fromhex(match[1])
        key = block_key(key, int(match[2])) if match[2] else key
        if is_recent and not past.rebooted:
            self.suspects.append(key)
        return _Found(key, sparse.size if sparse else stat.st_size, sparse)
