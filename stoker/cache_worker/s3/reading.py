"""GetObject and HeadObject."""

import re
from collections.abc import AsyncIterator
from email.utils import formatdate

from aiohttp import web

from stoker.api.objects import File
from stoker.cache_worker.s3.call import Call
from stoker.cache_worker.s3.documents import S3Error
from stoker.cache_worker.s3.sending import Sender
from stoker.cache_worker.tiers.payload import Bytes, FilePart, in_memory
from stoker.protocol.cache_files import BLOCK_SIZE, block_length
from stoker.sources.answers import http_time
from stoker.sources.store import SECOND
from stoker.sources.writing import to_metadata

_RANGE = re.compile(r"bytes=(?:(\d{1,19})-(\d{0,19})|-(\d{1,19}))", re.ASCII)
_AHEAD = 8
"""Blocks of the range asked for that are fetched beside the one being sent."""


async def get_object(call: Call) -> web.StreamResponse:
    file, details = await call.find(call.key)
    size, given = file.stored.size, call.request.headers
    headers = {
        "ETag": call.etag(file),
        "Last-Modified": formatdate(file.stored.mtime_ns // SECOND, usegmt=True),
        "Accept-Ranges": "bytes",
        "Content-Type": "application/x-directory" if call.key.endswith("/") else "application/octet-stream",
        **to_metadata(details, "x-amz-meta-"),
    }
    if not is_wanted(call, file):
        return web.Response(status=304, headers=headers)
    is_current = given.get("If-Range") in (None, headers["ETag"], headers["Last-Modified"])
    span = byte_range(given.get("Range", ""), size) if is_current else None
    (start, end), status = span or (0, size), 206 if span else 200
    if span:
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
    headers["Content-Length"] = str(end - start)
    if call.request.method == "HEAD" or start == end:
        return web.Response(status=status, headers=headers)

    rest = parts(call, file, start, end)
    part: FilePart | None = await anext(rest)  # a failure can still be told
    if part and part.length == end - start and (body := part.read_at_once()):
        return web.Response(body=body, status=status, headers=headers)
    sender = await Sender.begin(call.request, response := web.StreamResponse(status=status, headers=headers))
    with sender:
        while part:
            start += (sent := await sender.send(part))
            if sent < part.length:  # the cache disk is failing
                rest = _past_the_cache(call, file, start, end)
            part = await anext(rest, None)
    return response


async def parts(call: Call, file: File, start: int, end: int) -> AsyncIterator[FilePart]:
    """The bytes from `start` up to `end`, each part once it is here."""
    dataset, books, last = call.dataset, call.books, (end - 1) // BLOCK_SIZE
    if whole := dataset.cache.open_whole(file):
        books.activity.hits += 1
        books.read(books.origin(file, 0), end - start)
        yield FilePart(whole, start, end - start)
        return
    for block in range(first := start // BLOCK_SIZE, last + 1):
        origin, (within, length) = books.origin(file, block), _span(block, start, end)
        is_miss = origin in ("peer", "source")
        if block == first:
            books.activity.misses += is_miss
            books.activity.hits += not is_miss
        with call.waiting("data"):
            if data := await dataset.filler.alone(file, block, within, length):
                origin, part = "source", FilePart(await in_memory(Bytes(data)), 0, length)
            else:
                if is_miss:
                    snapshot = dataset.series.snapshots.get(call.snapshot, dataset.series.current)
                    dataset.note_miss(snapshot, file, block_length(file.stored.size, block))
                dataset.streams.reading(file, block)
                for ahead in range(block + 1, min(block + _AHEAD, last) + 1):
                    dataset.streams.want(file, ahead)
                found = await dataset.filler.part(file, block)
                part = FilePart(found.file, found.offset + within, length)
        books.read(origin, length)
        yield part


def is_wanted(call: Call, file: File, prefix: str = "") -> bool:
    """False if the client has this version. Raises if it insists on another."""
    headers, etag, modified = call.request.headers, call.etag(file).strip('"'), file.stored.mtime_ns // SECOND * SECOND

    def lists(name: str) -> bool:
        return not {"*", etag}.isdisjoint(
            each.strip().removeprefix("W/").strip('"') for each in headers[name].split(",")
        )

    match, none_match = f"{prefix}If-Match", f"{prefix}If-None-Match"
    until, since = (http_time(headers.get(f"{prefix}If-{word}-Since")) for word in ("Unmodified", "Modified"))
    if not lists(match) if match in headers else until and modified > until:
        raise S3Error(412, "PreconditionFailed", f"{file.stored.key!r} is not the version that was asked for")
    return not lists(none_match) if none_match in headers else not since or modified > since


def byte_range(header: str, size: int) -> tuple[int, int] | None:
    """None for the whole object, which is also what S3 sends for several ranges or a malformed one."""
    if not (found := _RANGE.fullmatch(header.strip())):
        return None
    first, last, suffix = found.groups()
    if last and int(last) < int(first):
        return None
    start, end = max(size - int(suffix), 0) if suffix else int(first), min(int(last) + 1, size) if last else size
    if start >= end:
        raise S3Error(416, "InvalidRange", f"the object has {size} bytes", {"Content-Range": f"bytes */{size}"})
    return start, end


async def _past_the_cache(call: Call, file: File, start: int, end: int) -> AsyncIterator[FilePart]:
    for block in range(start // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1):
        with call.waiting("data"):
            fetched = await call.dataset.filler.past_the_cache(file, block)
        yield FilePart(fetched, *_span(block, start, end))


def _span(block: int, start: int, end: int) -> tuple[int, int]:
    """Where in a block the range's bytes begin, and how many they are."""
    within = max(start - block * BLOCK_SIZE, 0)
    return within, min(end - block * BLOCK_SIZE, BLOCK_SIZE) - within
