"""Reading a snapshot: a SQLite file with one row for each directory entry."""

import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec

from stoker.api.errors import StokerError
from stoker.api.objects import DIRECTORY, Entry, File, LeftOut, StoredObject
from stoker.catalog.names import prefix_of, split

FORMAT = 1
_BATCH = 1000
_PAST_EVERY_PATH = b""  # SQLite sorts any blob after all text


class Summary(msgspec.Struct, kw_only=True):
    snapshot: str
    source: str
    generation: str
    started_ns: int
    files: int = 0
    empty_files: int = 0
    total_bytes: int = 0
    left_out: int = 0
    digest: int = 0
    """Equal for equal trees, in whatever order they were listed."""


class Tree:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found != FORMAT:
            raise StokerError(f"the catalog has format {found}, and this release reads format {FORMAT}")
        self.summary = msgspec.json.decode(db.execute("SELECT json FROM summary").fetchone()[0], type=Summary)

    @classmethod
    def open_sealed(cls, path: Path) -> Self:
        """Takes no lock, so no reader can get in anyone's way."""
        return cls(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True))

    def close(self) -> None:
        self._db.close()

    @property
    def file_size(self) -> int:
        return int(
            self._db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]
        )

    def lookup(self, path: str) -> Entry | None:
        row = self._db.execute(
            "SELECT name, size, mtime, object FROM dirs JOIN entries ON dir = id"
            " WHERE prefix = ? AND name = ? AND size >= ?",
            (*split(path), DIRECTORY),
        ).fetchone()
        return Entry(*row) if row else None

    def file(self, path: str) -> File | None:
        row = self._db.execute(
            "SELECT object, size, version, mtime FROM dirs JOIN entries ON dir = id"
            " WHERE prefix = ? AND name = ? AND size >= 0",
            split(path),
        ).fetchone()
        return File(row[0], StoredObject(path, *row[1:])) if row else None

    def list_dir(self, path: str, after: str, skip: int, limit: int) -> list[Entry]:
        rows = self._db.execute(
            "SELECT name, size, mtime, object FROM entries WHERE dir = (SELECT id FROM dirs WHERE prefix = ?)"
            " AND name > ? AND size >= ? ORDER BY name LIMIT ? OFFSET ?",
            (prefix_of(path), after, DIRECTORY, limit, skip),
        )
        return [Entry(*row) for row in rows]

    def walk(self, path: str = "") -> Iterator[File]:
        """Every file at or below `path`. No statement stays open between files, so the caller may take its time."""
        if file := self.file(path):
            yield file
        for directory, prefix in self._directories(path):
            after = ""
            while rows := self._db.execute(
                "SELECT name, object, size, version, mtime FROM entries"
                " WHERE dir = ? AND name > ? AND size >= 0 ORDER BY name LIMIT ?",
                (directory, after, _BATCH),
            ).fetchall():
                for name, object_id, size, version, mtime_ns in rows:
                    yield File(object_id, StoredObject(prefix + name, size, version, mtime_ns))
                after = rows[-1][0]

    def left_out(self, limit: int) -> list[LeftOut]:
        rows = self._db.execute("SELECT key, reason FROM left_out ORDER BY key LIMIT ?", (limit,))
        return [LeftOut(*row) for row in rows]

    def _directories(self, path: str) -> Iterator[tuple[int, str]]:
        start, end = prefix_of(path), f"{path}0" if path else _PAST_EVERY_PATH  # "0" follows "/"
        while rows := self._db.execute(
            "SELECT id, prefix FROM dirs WHERE prefix >= ? AND prefix < ? ORDER BY prefix LIMIT ?", (start, end, _BATCH)
        ).fetchall():
            yield from rows
            start = rows[-1][1] + "\x01"
