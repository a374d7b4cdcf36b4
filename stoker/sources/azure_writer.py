"""Writing block blobs. A directory is an empty blob with Hadoop's mark, which is also how Data Lake shows its own."""

import asyncio
import base64
import secrets
import time
from collections.abc import Mapping
from urllib.parse import quote
from xml.sax.saxutils import escape

from stoker.api.errors import StokerError, Unavailable
from stoker.api.objects import Details, StoredObject
from stoker.sources.answers import http_time, parse_xml
from stoker.sources.store import gone
from stoker.sources.writing import Head, Part, StoreWriter, Upload, UploadLost, from_metadata, to_metadata
from stoker.sources.xml_writer import Answer, Send, checksum

FOLDER_MARKS = ("hdi_isfolder", "is_directory")
"""Metadata with which Hadoop and others mark an empty blob as a folder."""
_META = "x-ms-meta-"
_MAX_BLOCKS, _NUMBER_DIGITS = 50_000, 5
_COPY_POLLS, _POLL_SECONDS = 1200, 0.5


def is_folder(headers: Mapping[str, str]) -> bool:
    return any(headers.get(_META + mark) == "true" for mark in FOLDER_MARKS)


class AzureWriter(StoreWriter):
    def __init__(self, container_url: str, sas: str, send: Send) -> None:
        self._container_url, self._sas = container_url, sas
        self._send = send

    async def head(self, key: str) -> Head | None:
        answer = await self._send("HEAD", key.removesuffix("/"), {}, {})
        if not answer or is_folder(answer.headers) != key.endswith("/"):
            return None
        headers = answer.headers
        stored = StoredObject(
            key, int(headers["Content-Length"]), _version(answer), http_time(headers["Last-Modified"])
        )
        return Head(stored, from_metadata(headers, _META))

    async def put(self, key: str, data: bytes, details: Details) -> StoredObject:
        headers = to_metadata(details, _META) | await checksum(data) | {"x-ms-blob-type": "BlockBlob"}
        if key.endswith("/"):
            headers[_META + FOLDER_MARKS[0]] = "true"
        if not (answer := await self._send("PUT", key.removesuffix("/"), {}, headers, data)):
            raise StokerError(f"the store does not take the key {key!r}")
        return StoredObject(key, len(data), _version(answer), time.time_ns())

    async def copy(self, source: StoredObject, key: str, details: Details) -> StoredObject:
        headers, wanted = to_metadata(details, _META), f'"{source.version}"'
        if key == source.key:
            answer = await self._send("PUT", key, {"comp": "metadata"}, headers | {"if-match": wanted}, b"")
        else:
            url = f"{self._container_url}/{quote(source.key)}" + (f"?{self._sas}" if self._sas else "")
            headers |= {"x-ms-copy-source": url, "x-ms-source-if-match": wanted}
            answer = await self._send("PUT", key, {}, headers, b"")
        for _ in range(_COPY_POLLS):  # inside one account, a copy is usually done at once
            if not answer:
                raise gone(source)
            if (state := answer.headers.get("x-ms-copy-status", "success")) == "success":
                return StoredObject(key, source.size, _version(answer), time.time_ns())
            if state != "pending":
                break
            await asyncio.sleep(_POLL_SECONDS)
            answer = await self._send("HEAD", key, {}, {})
        raise Unavailable(f"the store did not finish copying {source.key!r}")

    async def append(self, base: StoredObject, tail: bytes, details: Details) -> StoredObject | None:
        """Commits the blob's own blocks again, with one more. All of a blob's ids must have one length."""
        listing = await self._send("GET", base.key, {"comp": "blocklist"}, {})
        names = parse_xml(listing.body, "BlockList").iterfind("CommittedBlocks/Block/Name") if listing else ()
        blocks, upload = [name.text or "" for name in names], Upload(base.key, await self.begin(base.key, details))
        if not 0 < len(blocks) < _MAX_BLOCKS or len(base64.b64decode(blocks[0])) != len(upload.id) + _NUMBER_DIGITS:
            return None
        last = await self.put_part(upload, Part(len(blocks) + 1, base.size, len(tail)), tail)
        listed = [*(f"<Committed>{escape(each)}</Committed>" for each in blocks), f"<Latest>{last}</Latest>"]
        answer = await self._commit(base.key, listed, to_metadata(details, _META) | {"if-match": f'"{base.version}"'})
        return answer and StoredObject(base.key, base.size + len(tail), _version(answer), time.time_ns())

    async def delete(self, key: str) -> None:
        await self._send("DELETE", key.removesuffix("/"), {}, {})

    async def begin(self, key: str, details: Details) -> str:
        """The id only keeps these blocks apart from another writer's."""
        return secrets.token_hex(8)

    async def put_part(self, upload: Upload, part: Part, data: bytes) -> str:
        block = base64.b64encode(f"{upload.id}{part.number:0{_NUMBER_DIGITS}}".encode()).decode()
        if not await self._send("PUT", upload.key, {"comp": "block", "blockid": block}, await checksum(data), data):
            raise StokerError(f"the store does not take the key {upload.key!r}")
        return block

    async def complete(self, upload: Upload, tags: Mapping[Part, str], details: Details) -> StoredObject:
        listed = [f"<Latest>{tags[part]}</Latest>" for part in sorted(tags)]
        if not (answer := await self._commit(upload.key, listed, to_metadata(details, _META))):
            raise UploadLost("another writer's blob has displaced the blocks")
        return StoredObject(upload.key, sum(part.length for part in tags), _version(answer), time.time_ns())

    async def abort(self, upload: Upload) -> None:
        """Azure has no such call. It drops uncommitted blocks at the blob's next write, or after a week."""

    async def _commit(self, key: str, listed: list[str], headers: dict[str, str]) -> Answer | None:
        body = f"<BlockList>{''.join(listed)}</BlockList>".encode()
        return await self._send("PUT", key, {"comp": "blocklist"}, headers, body)


def _version(answer: Answer) -> str:
    return answer.headers["ETag"].strip('"')
