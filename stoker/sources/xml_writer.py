"""Writing through S3's XML API, which OSS shares, and GCS too under other header names."""

import asyncio
import base64
import hashlib
import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple, Protocol
from urllib.parse import quote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from stoker.api.errors import StokerError, Unavailable
from stoker.api.objects import Details, StoredObject
from stoker.api.quantities import KIB
from stoker.sources.answers import http_time, parse_xml
from stoker.sources.store import gone
from stoker.sources.writing import UNFINISHED, Head, Part, StoreWriter, Upload, UploadLost, from_metadata, to_metadata

_WORTH_A_THREAD = 256 * KIB


class Answer(NamedTuple):
    headers: Mapping[str, str]
    body: bytes


class Send(Protocol):
    async def __call__(
        self, method: str, key: str, params: dict[str, str], headers: dict[str, str], body: bytes | None = None
    ) -> Answer | None:
        """None if the key, the upload or the version asked for does not exist."""


class XmlWriter(StoreWriter):
    copies_parts = True
    dialect = "x-amz-"

    def __init__(self, bucket: str, send: Send) -> None:
        self._bucket = bucket
        self._send = send

    async def head(self, key: str) -> Head | None:
        if not (answer := await self._send("HEAD", key, {}, {})):
            return None
        headers = answer.headers
        size = int(headers.get("x-goog-stored-content-length") or headers["Content-Length"])
        stored = StoredObject(key, size, self._version(answer), http_time(headers.get("Last-Modified")))
        return Head(stored, from_metadata(headers, f"{self.dialect}meta-"))

    async def put(self, key: str, data: bytes, details: Details) -> StoredObject:
        answer = await self._send("PUT", key, {}, self._metadata(details) | await checksum(data), data)
        return StoredObject(key, len(data), self._version(_present(answer, key)), time.time_ns())

    async def copy(self, source: StoredObject, key: str, details: Details) -> StoredObject:
        headers = self._metadata(details) | self._copying(source) | {f"{self.dialect}metadata-directive": "REPLACE"}
        if not (answer := await self._send("PUT", key, {}, headers, b"")):
            raise gone(source)
        return StoredObject(key, source.size, self._version(answer, "CopyObjectResult"), time.time_ns())

    async def delete(self, key: str) -> None:
        await self._send("DELETE", key, {}, {})

    async def begin(self, key: str, details: Details) -> str:
        answer = _present(await self._send("POST", key, {"uploads": ""}, self._metadata(details), b""), key)
        return _text(answer, "InitiateMultipartUploadResult", "UploadId")

    async def put_part(self, upload: Upload, part: Part, data: bytes) -> str:
        answer = await self._send("PUT", upload.key, _of_part(upload, part), await checksum(data), data)
        return _still_open(answer).headers["ETag"]

    async def copy_part(self, upload: Upload, part: Part, source: StoredObject) -> str:
        span = {"x-amz-copy-source-range": f"bytes={part.offset}-{part.offset + part.length - 1}"}
        answer = await self._send("PUT", upload.key, _of_part(upload, part), self._copying(source) | span, b"")
        if not answer:
            raise gone(source)
        return _text(answer, "CopyPartResult", "ETag")

    async def complete(self, upload: Upload, tags: Mapping[Part, str], details: Details) -> StoredObject:
        listed = "".join(
            f"<Part><PartNumber>{part.number}</PartNumber><ETag>{escape(tags[part])}</ETag></Part>"
            for part in sorted(tags)
        )
        body = f"<CompleteMultipartUpload>{listed}</CompleteMultipartUpload>".encode()
        if answer := await self._send("POST", upload.key, {"uploadId": upload.id}, {}, body):
            version = self._version(answer, "CompleteMultipartUploadResult")
        else:  # perhaps an earlier try worked, and its answer was lost
            head = await self._send("HEAD", upload.key, {}, {})
            version = self._version(_still_open(head if head and head.headers["ETag"] == _etag_of(tags) else None))
        return StoredObject(upload.key, sum(part.length for part in tags), version, time.time_ns())

    async def abort(self, upload: Upload) -> None:
        await self._send("DELETE", upload.key, {"uploadId": upload.id}, {})

    def _metadata(self, details: Details) -> dict[str, str]:
        return to_metadata(details, f"{self.dialect}meta-")

    def _copying(self, source: StoredObject) -> dict[str, str]:
        return {f"{self.dialect}copy-source": f"/{self._bucket}/{quote(source.key)}"} | self._only(source)

    def _only(self, source: StoredObject) -> dict[str, str]:
        return {"x-amz-copy-source-if-match": f'"{source.version}"'}

    def _version(self, answer: Answer, document: str = "") -> str:
        return (_text(answer, document, "ETag") if document else answer.headers["ETag"]).strip('"')


class GcsWriter(XmlWriter):
    copies_parts = False
    dialect = "x-goog-"

    async def append(self, base: StoredObject, tail: bytes, details: Details) -> StoredObject | None:
        """Only objects can be composed, so the tail is one for a moment."""
        folder, slash, _ = base.key.rpartition("/")
        piece = await self.put(f"{folder}{slash}{UNFINISHED}{secrets.token_hex(8)}", tail, Details())
        listed = "".join(
            f"<Component><Name>{escape(each.key)}</Name><Generation>{each.version}</Generation></Component>"
            for each in (base, piece)
        )
        try:
            body = f"<ComposeRequest>{listed}</ComposeRequest>".encode()
            answer = await self._send("PUT", base.key, {"compose": ""}, self._metadata(details), body)
        finally:
            await self.delete(piece.key)
        return answer and StoredObject(base.key, base.size + len(tail), self._version(answer), time.time_ns())

    def _only(self, source: StoredObject) -> dict[str, str]:
        return {"x-goog-copy-source-generation": source.version}

    def _version(self, answer: Answer, document: str = "") -> str:
        super()._version(answer, document)  # finds an error that came with status 200
        return answer.headers["x-goog-generation"]


async def checksum(data: bytes) -> dict[str, str]:
    """With it, the store refuses bytes that were damaged on the way."""

    def digest() -> bytes:
        return hashlib.md5(data, usedforsecurity=False).digest()

    value = digest() if len(data) < _WORTH_A_THREAD else await asyncio.to_thread(digest)
    return {"content-md5": base64.b64encode(value).decode()}


def _etag_of(tags: Mapping[Part, str]) -> str:
    """What S3 gives an object that is made of these parts."""
    digests = b"".join(bytes.fromhex(tags[part].strip('"')) for part in sorted(tags))
    return f'"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(tags)}"'


def _of_part(upload: Upload, part: Part) -> dict[str, str]:
    return {"uploadId": upload.id, "partNumber": str(part.number)}


def _present(answer: Answer | None, key: str) -> Answer:
    if not answer:
        raise StokerError(f"the store does not take the key {key!r}")
    return answer


def _still_open(answer: Answer | None) -> Answer:
    if not answer:
        raise UploadLost("the store no longer has the upload")
    return answer


def _text(answer: Answer, document: str, tag: str) -> str:
    """A long request is answered with status 200 at once, and with an error document if it then fails."""
    root: ElementTree.Element = parse_xml(answer.body.strip(), "")
    if not root.tag.endswith(document) or not (text := root.findtext(f"{{*}}{tag}")):
        raise Unavailable(f"the store failed half-way ({root.findtext('{*}Code', 'no code')[:80]})")
    return text
