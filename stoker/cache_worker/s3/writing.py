"""PutObject, CopyObject and the deletions. The store has each change when it is answered, also with write-back."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import unquote

from aiohttp import web

from stoker.api.errors import Refusal, StokerError
from stoker.api.objects import Details, File, StoredObject
from stoker.api.quantities import GIB
from stoker.cache_worker.s3.bodies import MAX_DOCUMENT, Body
from stoker.cache_worker.s3.call import Call
from stoker.cache_worker.s3.documents import S3Error, document, group, iso_time, parse, tag, translated
from stoker.cache_worker.s3.reading import is_wanted, parts
from stoker.cache_worker.s3.spool import spooled
from stoker.cache_worker.writing.nodes import file_of
from stoker.catalog.names import split
from stoker.protocol.cache_files import BLOCK_SIZE
from stoker.sources.writer import Writer
from stoker.sources.writing import from_metadata

MAX_BODY = 5 * GIB
MAX_DELETIONS = 1000
COPY_SOURCE = "x-amz-copy-source"
_DELETIONS_AT_ONCE = 16


async def put_object(call: Call) -> web.Response:
    writer, details = await call.writer(call.key), details_of(call)
    if COPY_SOURCE in call.request.headers:
        return await _copy(call, writer, details)
    body = Body(call, MAX_BODY)
    if body.size:
        call.expect_a_file()
    return web.Response(headers={"ETag": call.etag(await _put(call, writer, body.size, body.pieces(), details))})


async def delete_object(call: Call) -> web.Response:
    await _delete(call, call.key)
    return web.Response(status=204)


async def delete_objects(call: Call) -> web.Response:
    root = parse(await Body(call, MAX_DOCUMENT).whole())
    keys = [each.text or "" for each in root.iterfind("{*}Object/{*}Key")]
    if not 0 < len(keys) <= MAX_DELETIONS:
        raise S3Error(400, "MalformedXML", f"one request deletes from 1 to {MAX_DELETIONS} keys")
    is_quiet, slots = root.findtext("{*}Quiet", "").strip() == "true", asyncio.Semaphore(_DELETIONS_AT_ONCE)

    async def delete(key: str) -> str:
        try:
            async with slots:
                await _delete(call, key)
        except (S3Error, StokerError, Refusal) as error:
            return group("Error", tag("Key", key), *translated(error).fields)
        return "" if is_quiet else group("Deleted", tag("Key", key))

    return document("DeleteResult", await asyncio.gather(*map(delete, keys)))


def details_of(call: Call) -> Details:
    return from_metadata(call.request.headers, "x-amz-meta-")


def written(call: Call, stored: StoredObject) -> File:
    call.dataset.live.doubt(stored.key.removesuffix("/"))
    return file_of(stored)


async def copy_source(call: Call) -> tuple[File, Details]:
    path, _, version = call.request.headers[COPY_SOURCE].partition("?")
    bucket, _, key = unquote(path).removeprefix("/").partition("/")
    if bucket != call.bucket or version not in ("", "versionId=null"):
        raise S3Error(403, "AccessDenied", f"these keys can copy only from the present contents of {call.bucket}")
    file, details = await call.find(key)
    if not is_wanted(call, file, f"{COPY_SOURCE}-"):
        raise S3Error(412, "PreconditionFailed", f"{key!r} is a version that was ruled out")
    return file, details


async def bytes_of(call: Call, file: File, start: int, end: int) -> AsyncIterator[bytes]:
    if start < end:
        async for part in parts(call, file, start, end):
            for within in range(0, part.length, BLOCK_SIZE):
                piece = part._replace(offset=part.offset + within, length=min(part.length - within, BLOCK_SIZE))
                yield await asyncio.to_thread(piece.read)


async def _put(call: Call, writer: Writer, size: int, pieces: AsyncIterator[bytes], details: Details) -> File:
    keeping = call.dataset.writing.keeping
    async with spooled(call.dataset, size, pieces) as spool:
        with call.waiting("writes"):
            file = written(call, await writer.put(call.key, spool.data, details))
        await keeping.adopt(file, spool.path)
    await keeping.hand_on(file)
    return file


async def _copy(call: Call, writer: Writer, given: Details) -> web.Response:
    source, kept = await copy_source(call)
    details = given if call.request.headers.get("x-amz-metadata-directive") == "REPLACE" else kept
    stored = source.stored
    if stored.size:
        call.expect_a_file()
    if stored.size and stored.version.startswith(writer.tag) and stored.key.startswith(writer.prefix):
        with call.waiting("writes"):
            file = written(call, await writer.copy(stored, call.key, details))
    elif stored.size > MAX_BODY:
        raise S3Error(400, "EntityTooLarge", "copy an object of this size between two sources in parts")
    else:
        file = await _put(call, writer, stored.size, bytes_of(call, source, 0, stored.size), details)
    fields = [tag("ETag", call.etag(file)), tag("LastModified", iso_time(file.stored.mtime_ns))]
    return document("CopyObjectResult", fields)


async def _delete(call: Call, key: str) -> None:
    writer = await call.writer(key)
    with call.waiting("writes"):
        if not writer.store.has_folders:
            await writer.delete(key)
        else:  # as in a bucket, a directory lasts as long as its entries
            if not key.endswith("/") and await writer.head(key):
                await writer.delete(key)
            with contextlib.suppress(StokerError):
                folder = split(key)[0]
                while len(folder) > len(writer.prefix):
                    await writer.delete(folder)
                    folder = split(folder[:-1])[0]
    call.dataset.live.doubt(key.removesuffix("/"))
