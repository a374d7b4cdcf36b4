"""Writing to a local or NFS folder. A file is made under a hidden name, and renamed once it is on the disk."""

import asyncio
import contextlib
import errno
import hashlib
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from stoker.api.errors import AccessDenied, StokerError
from stoker.api.objects import Details, StoredObject
from stoker.sources.store import gone
from stoker.sources.writing import UNFINISHED, UNPLACED, Head, Part, StoreWriter, Upload, UploadLost

T = TypeVar("T")


def version_of(status: os.stat_result) -> str:
    # Copying tools restore mtime, but none can restore ctime. The device number differs between NFS clients.
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


class FolderWriter(StoreWriter):
    keeps_links = False
    """Reading follows links, so one that was written could not be read back as it is."""
    has_folders = True
    max_key_bytes = 4095

    async def head(self, key: str) -> Head | None:
        def look() -> Head | None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(f"/{key}")
                if stat.S_ISREG(status.st_mode) or key.endswith("/"):
                    return Head(_stored(key, status), Details(status.st_mode, status.st_mtime_ns))
            return None

        return await _run(look)

    async def put(self, key: str, data: bytes, details: Details) -> StoredObject:
        def make_directory() -> StoredObject:
            os.makedirs(f"/{key}", exist_ok=True)
            _describe(Path("/", key), details)
            return _stored(key, os.stat(f"/{key}"))

        if key.endswith("/"):
            return await _run(make_directory)
        return await self._make(key, details, lambda path: path.write_bytes(data))

    async def copy(self, source: StoredObject, key: str, details: Details) -> StoredObject:
        def fill(path: Path) -> None:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"/{source.key}", path)
                if version_of(os.stat(f"/{source.key}")) == source.version:
                    return
            raise gone(source)

        return await self._make(key, details, fill)

    async def delete(self, key: str) -> None:
        def remove() -> None:
            with contextlib.suppress(FileNotFoundError):
                (os.rmdir if key.endswith("/") else os.unlink)(f"/{key}")

        await _run(remove)

    async def begin(self, key: str, details: Details) -> str:
        def start() -> str:
            path = _unfinished(upload := Upload(key, secrets.token_hex(8)))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            return upload.id

        return await _run(start)

    async def put_part(self, upload: Upload, part: Part, data: bytes) -> str:
        def write() -> str:
            if part.offset == UNPLACED:
                _unfinished(upload).stat()
                tag = hashlib.md5(data, usedforsecurity=False).hexdigest()
                with tempfile.NamedTemporaryFile(prefix=f"{_unfinished(upload)}.", delete=False) as aside:
                    aside.write(data)
                os.replace(aside.name, _part_file(upload, part, tag))
                return tag
            with _unfinished(upload).open("r+b") as file:
                file.seek(part.offset)
                return str(file.write(data))

        return await _run(write)

    async def complete(self, upload: Upload, tags: Mapping[Part, str], details: Details) -> StoredObject:
        def finish() -> StoredObject:
            with _unfinished(upload).open("r+b") as file:
                if unplaced := sorted(part for part in tags if part.offset == UNPLACED):
                    for part in unplaced:
                        with _part_file(upload, part, tags[part]).open("rb") as aside:
                            shutil.copyfileobj(aside, file)
                    file.truncate()
                    _remove_parts(upload)
                _describe(_unfinished(upload), details)
                os.fsync(file.fileno())
                _unfinished(upload).replace(f"/{upload.key}")
                stored = _stored(upload.key, os.fstat(file.fileno()))
            folder = os.open(_unfinished(upload).parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
            return stored

        return await _run(finish)

    async def abort(self, upload: Upload) -> None:
        await _run(lambda: _unfinished(upload).unlink(missing_ok=True))
        await _run(lambda: _remove_parts(upload))

    async def _make(self, key: str, details: Details, fill: Callable[[Path], object]) -> StoredObject:
        upload = Upload(key, await self.begin(key, details))
        try:
            await _run(lambda: fill(_unfinished(upload)))
            return await self.complete(upload, {}, details)
        except BaseException:
            await self.abort(upload)
            raise


def _unfinished(upload: Upload) -> Path:
    return Path("/", upload.key).with_name(UNFINISHED + upload.id)


def _part_file(upload: Upload, part: Part, tag: str) -> Path:
    return _unfinished(upload).with_name(f"{UNFINISHED}{upload.id}.{part.number}.{quote(tag.strip(chr(34)), safe='')}")


def _remove_parts(upload: Upload) -> None:
    for path in _unfinished(upload).parent.glob(f"{UNFINISHED}{upload.id}.*"):
        path.unlink(missing_ok=True)


def _describe(path: Path, details: Details) -> None:
    if details.mode:
        path.chmod(details.mode & 0o1777)  # never set-user-id, as the file is the worker's
    if details.mtime_ns is not None:
        os.utime(path, ns=(details.mtime_ns, details.mtime_ns))


def _stored(key: str, status: os.stat_result) -> StoredObject:
    return StoredObject(key, status.st_size, version_of(status), status.st_mtime_ns)


async def _run(work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except OSError as error:
        kinds = {errno.EACCES: AccessDenied, errno.EROFS: AccessDenied, errno.ENOENT: UploadLost}
        raise kinds.get(error.errno or 0, StokerError)(f"cannot write to the folder: {error.strerror}") from None
