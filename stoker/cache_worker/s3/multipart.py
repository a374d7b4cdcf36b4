"""Multipart uploads, passed on to the store's own. No worker keeps anything, so any can take the next request."""

import base64
import hmac
import re

import msgspec
from aiohttp import web

from stoker.api.errors import StokerError
from stoker.api.objects import Details
from stoker.cache_worker.s3.bodies import MAX_DOCUMENT, Body
from stoker.cache_worker.s3.call import Call
from stoker.cache_worker.s3.documents import S3Error, document, invalid, iso_time, number, parse, tag
from stoker.cache_worker.s3.reading import byte_range
from stoker.cache_worker.s3.spool import spooled
from stoker.cache_worker.s3.writing import COPY_SOURCE, MAX_BODY, bytes_of, copy_source, details_of, written
from stoker.sources.writing import UNPLACED, Part, Upload

MAX_PARTS = 10_000
_ID_FORMAT = 1
_MAC_BYTES = 16
_TAG = re.compile(r"[\w+/=-]{1,200}", re.ASCII)
_MD5 = re.compile(r"[0-9a-fA-F]{32}")


async def begin_upload(call: Call) -> web.Response:
    writer, details = await call.writer(call.key), details_of(call)
    call.expect_a_file()
    with call.waiting("writes"):
        upload = await writer.begin(call.key, details)
    facts = msgspec.msgpack.encode((_ID_FORMAT, upload.id, details))
    upload_id = base64.urlsafe_b64encode(_mac(call, facts) + facts).decode().rstrip("=")
    fields = [tag("Bucket", call.bucket), tag("Key", call.key), tag("UploadId", upload_id)]
    return document("InitiateMultipartUploadResult", fields)


async def put_part(call: Call) -> web.Response:
    writer, (upload, _), headers = await call.writer(call.key), _upload(call), call.request.headers
    place, source = _part_number(call.query.get("partNumber", "")), None
    if COPY_SOURCE in headers:
        source, _ = await copy_source(call)
        span = byte_range(wanted := headers.get(f"{COPY_SOURCE}-range", ""), source.stored.size)
        start, end = span or (0, source.stored.size)
        if (wanted and not span) or end - start > MAX_BODY:
            raise invalid(f"{COPY_SOURCE}-range must be like bytes=0-99, and a part has at most 5Gi")
        size, pieces = end - start, bytes_of(call, source, start, end)
    else:
        size, pieces = (body := Body(call, MAX_BODY)).size, body.pieces()
    async with spooled(call.dataset, size, pieces) as spool:
        with call.waiting("writes"):
            etag = '"{}"'.format((await writer.put_part(upload, Part(place, UNPLACED, size), spool.data)).strip('"'))
    if source:
        return document("CopyPartResult", [tag("ETag", etag), tag("LastModified", iso_time(source.stored.mtime_ns))])
    return web.Response(headers={"ETag": etag})


async def complete_upload(call: Call) -> web.Response:
    writer, (upload, details) = await call.writer(call.key), _upload(call)
    listed = parse(await Body(call, MAX_DOCUMENT, has_checksums=False).whole()).findall("{*}Part")
    places = [_part_number(each.findtext("{*}PartNumber", "").strip()) for each in listed]
    etags = [each.findtext("{*}ETag", "").strip().strip('"') for each in listed]
    if not places or places != sorted(set(places)):
        raise S3Error(400, "InvalidPartOrder", "list at least one part, and each once, in rising order")
    if not all(map(_TAG.fullmatch, etags)):
        raise S3Error(400, "InvalidPart", "a part's ETag is not one that this endpoint gave")
    tags = {
        Part(at, UNPLACED, 0): f'"{etag}"' if _MD5.fullmatch(etag) else etag
        for at, etag in zip(places, etags, strict=True)
    }
    with call.waiting("writes"):
        try:
            stored = await writer.complete(upload, tags, details)
        except StokerError as error:
            raise S3Error(400, "InvalidPart", str(error)) if type(error) is StokerError else error from None
        head = await writer.head(call.key)  # for its size
    file = written(call, head.stored if head and head.stored.version == stored.version else stored)
    fields = [tag("Bucket", call.bucket), tag("Key", call.key), tag("ETag", call.etag(file))]
    return document("CompleteMultipartUploadResult", fields)


async def abort_upload(call: Call) -> web.Response:
    writer = await call.writer(call.key)
    await writer.abort(_upload(call)[0])
    return web.Response(status=204)


def _upload(call: Call) -> tuple[Upload, Details]:
    """Its id is signed, as the store's own becomes part of a request or of a file's name."""
    try:
        raw = base64.urlsafe_b64decode(call.query["uploadId"] + "==")
    except ValueError:
        raw = b""
    if not hmac.compare_digest(raw[:_MAC_BYTES], _mac(call, raw[_MAC_BYTES:])):
        raise S3Error(404, "NoSuchUpload", "no upload of this key was begun with that id and these keys")
    _, store_id, details = msgspec.msgpack.decode(raw[_MAC_BYTES:], type=tuple[int, str, Details])
    return Upload(call.key, store_id), details


def _mac(call: Call, facts: bytes) -> bytes:
    """A client knows its own secret, so the workers' is part of the key."""
    key = f"{call.worker_secret}\0{call.signed.key.secret}".encode()
    return hmac.digest(key, f"upload\0{call.key}\0".encode() + facts, "sha256")[:_MAC_BYTES]


def _part_number(text: str) -> int:
    if not (place := number("a part's number", text, MAX_PARTS)):
        raise invalid("parts are numbered from 1")
    return place
