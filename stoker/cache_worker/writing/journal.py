"""A mount's nodes on disk, as a log: the last record of an id counts, and a torn or damaged end is ignored.

Appending is one write, which outlasts the worker. `sync` makes all that came before outlast the machine.
"""

import asyncio
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from struct import Struct
from zlib import crc32

import msgspec

from stoker.api.errors import StokerError
from stoker.cache_worker.tiers.payload import write_all
from stoker.cache_worker.writing.record import Record
from stoker.protocol.descriptor import Descriptor

NAME = "journal"
_FORMAT = b"stoker journal 1\n"
_FRAME = Struct("<II")  # length, checksum
_SLACK = 10_000
"""Records beyond twice the living ones, at which it is written anew."""


class Journal:
    def __init__(self, folder: Path, living: Callable[[], Iterable[Record]]) -> None:
        self._path = folder / NAME
        self._living = living
        self._end = self._room = 0
        self._is_behind = False

    def read(self) -> list[Record]:
        records: dict[int, Record] = {}
        data = memoryview(self._path.read_bytes() if self._path.exists() else b"")
        if any(data[: len(_FORMAT)]) and data[: len(_FORMAT)] != _FORMAT:
            raise StokerError(f"{self._path} was written by a later version of Stoker")
        start = len(_FORMAT)
        while start + _FRAME.size < len(data):
            length, checksum = _FRAME.unpack_from(data, start)
            body = data[start + _FRAME.size : (start := start + _FRAME.size + length)]
            if not body or crc32(body) != checksum:
                break
            if isinstance(entry := msgspec.msgpack.decode(body, type=Record | int), int):
                records.pop(entry, None)
            else:
                records[entry.id] = entry
        return list(records.values())

    def rewrite(self) -> None:
        records = list(self._living())
        data, draft = b"".join([_FORMAT, *map(_frame, records)]), self._path.with_suffix(".new")
        file = Descriptor(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        write_all(file, data, 0)
        if any(record.pending for record in records):
            os.fsync(file.fd)
        draft.replace(self._path)
        self._file, self._end, self._room = file, len(data), len(records) + _SLACK
        self._is_behind = False

    def append(self, entry: Record | int) -> None:
        """A number removes that node. If the disk fails, `catch_up` must succeed before anything is acknowledged."""
        if self._is_behind:
            return
        try:
            write_all(self._file, frame := _frame(entry), self._end)
            self._end, self._room = self._end + len(frame), self._room - 1
            if self._room <= 0:
                self.rewrite()
        except OSError:
            self._is_behind = True

    def catch_up(self) -> None:
        if self._is_behind or not os.fstat(self._file.fd).st_nlink:
            self.rewrite()

    async def sync(self) -> None:
        def flush(file: Descriptor) -> None:
            os.fsync(file.fd)
            for folder in list(self._path.parents)[:4]:  # up to the tier's own, any of which may be new
                opened = Descriptor(os.open(folder, os.O_RDONLY))
                os.fsync(opened.fd)

        self.catch_up()
        await asyncio.to_thread(flush, self._file)


def _frame(entry: Record | int) -> bytes:
    body = msgspec.msgpack.encode(entry)
    return _FRAME.pack(len(body), crc32(body)) + body
