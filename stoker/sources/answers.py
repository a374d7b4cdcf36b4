"""Reading HTTP answers, with nothing taken on trust: status, range and length are all checked."""

from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar
from xml.etree import ElementTree

import aiohttp
import msgspec

from stoker.api.errors import AccessDenied, NotFound, StokerError, Unavailable
from stoker.api.objects import StoredObject
from stoker.sources.block_client import Reply
from stoker.sources.store import SECOND, gone

T = TypeVar("T")

MAX_SKIP = 256 << 20
"""How far into an object we read to reach a range that the server ignored; the cost grows with the square."""
MAX_DOCUMENT = 64 << 20
_WRONG_ANSWER = "the answer is not what this kind of store sends; is the endpoint right?"


def status_failure(status: int, detail: str = "", *, anonymous: bool = False) -> StokerError:
    answer = f"HTTP {status} {detail}".strip()
    if status in (401, 403) and anonymous:
        return AccessDenied(f"no credentials were found, and the data is not public ({answer})")
    if status in (401, 403):
        return AccessDenied(f"access denied; check the credentials ({answer})")
    if status in (404, 410):
        return NotFound(f"not found ({answer})")
    if status in (408, 429, 499) or (status >= 500 and status != 501):
        return Unavailable(f"the store is failing or busy ({answer})")
    return StokerError(f"the store refused the request ({answer})")


def http_time(text: str | None) -> int:
    parsed = parsedate_tz(text) if text else None
    return mktime_tz(parsed) * SECOND if parsed else 0


def etag(response: aiohttp.ClientResponse | Reply) -> str:
    if "etag" not in response.headers:  # a proxy's own page, say, which tells nothing about the object
        raise Unavailable(_WRONG_ANSWER)
    return response.headers["etag"].strip('"')


def describe(key: str, head: aiohttp.ClientResponse) -> StoredObject:
    if head.content_length is None:
        raise StokerError(f"the store gives no size for {key!r}")
    return StoredObject(key, head.content_length, etag(head), http_time(head.headers.get("Last-Modified")))


async def read_document(response: aiohttp.ClientResponse) -> bytes:
    """A listing or an error, which a wrong endpoint must not be able to make endless."""
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > MAX_DOCUMENT:
            raise StokerError(f"the store's answer is over the limit of {MAX_DOCUMENT >> 20} MiB")
    return bytes(body)


async def read_json(response: aiohttp.ClientResponse, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(await read_document(response), type=shape, strict=False)
    except msgspec.DecodeError:
        raise Unavailable(_WRONG_ANSWER) from None


def parse_xml(body: bytes, tag: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        raise Unavailable(_WRONG_ANSWER) from None
    if not root.tag.endswith(tag):
        raise Unavailable(_WRONG_ANSWER)
    return root


async def read_range(response: aiohttp.ClientResponse, stored: StoredObject, offset: int, length: int) -> bytes:
    """The wanted bytes out of a 200 or 206 answer whose version the caller has checked."""
    if response.status == 206:
        check_range(response.headers.get("Content-Range", ""), stored, offset, length)
        return await read_span(response, stored.key, 0, length, length)
    return await read_span(response, stored.key, offset, length, stored.size)


def check_range(content_range: str, stored: StoredObject, offset: int, length: int) -> None:
    span, _, size = content_range.partition("/")
    if size.isdecimal() and int(size) != stored.size:
        raise gone(stored)
    if span != f"bytes {offset}-{offset + length - 1}":
        raise Unavailable(f"the store sent the wrong range of {stored.key!r}")


async def read_span(response: aiohttp.ClientResponse, key: str, skip: int, length: int, expected: int) -> bytes:
    """`length` bytes from position `skip` of a body that must be `expected` bytes long."""
    if response.content_length not in (None, expected):
        raise Unavailable(f"the store sent {response.content_length} bytes of {key!r} instead of {expected}")
    if skip > MAX_SKIP:
        raise StokerError(f"the server ignores ranges, so only the first {MAX_SKIP >> 20} MiB of a file can be read")
    if response.content_length == length:
        return await response.read()
    try:
        for start in range(0, skip, 1 << 20):
            await response.content.readexactly(min(skip - start, 1 << 20))
        data = await response.content.readexactly(length)
    except EOFError:
        raise Unavailable(f"the store sent too little of {key!r}") from None
    if skip + length == expected and await response.content.read(1):
        raise Unavailable(f"the store sent too much of {key!r}")
    return data
