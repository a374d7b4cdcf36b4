"""S3 and its dialects, over plain HTTP: this is the hot path, and an SDK call costs several times the CPU."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar
from urllib.parse import quote, unquote

from aiohttp import ClientResponse

from stoker.api.errors import AccessDenied, StokerError, Unavailable
from stoker.api.objects import StoredObject
from stoker.sources import s3_xml
from stoker.sources.answers import check_range, describe, etag, read_document, read_range, status_failure
from stoker.sources.base import Page
from stoker.sources.block_client import Reply
from stoker.sources.s3_profiles import REGION, Profile, oss_profile, s3_profile
from stoker.sources.settings import Settings
from stoker.sources.sigv4 import Keys, sign
from stoker.sources.store import Query, Store, gone, no_bucket
from stoker.sources.transport import Transport, query_string, range_header
from stoker.sources.xml_writer import Answer, XmlWriter

T = TypeVar("T")

MAX_KEY_BYTES = 1024
_DOT_SEGMENT = re.compile(r"(?<![^/\\])\s*\.\.?\s*(?![^/\\])")
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "SecurityTokenExpired"}
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"}
_IMPOSSIBLE_NAME = {"XMinioInvalidObjectName", "XMinioInvalidResourceName", "KeyTooLongError"}


def connect(settings: Settings) -> tuple[Store, str]:
    bucket, root = settings.bucket_and_root()
    profile = (oss_profile if settings.scheme == "oss" else s3_profile)(settings, bucket)
    return S3Store(profile, Transport(settings, profile.ca_file)), root


class _NoSuchKey(Exception):
    """Also stands for a key whose version is not the one asked for."""


class _Expired(AccessDenied, Unavailable):
    """Of credentials that have worked. Whoever renews them may be a little late, so it is tried again."""


class S3Store(Store):
    def __init__(self, profile: Profile, transport: Transport) -> None:
        self.name = f"s3+{profile.endpoint / profile.bucket}" if profile.endpoint else f"s3://{profile.bucket}"
        self.ordered = profile.zone is None
        self._profile = profile
        self._service = "s3express" if profile.zone else "s3"
        self._transport = transport
        self._was_admitted = False
        self._move_to(profile.region)
        self.writer = XmlWriter(profile.bucket, self._send)

    def _move_to(self, region: str) -> None:
        url = self._profile.url(region)
        self._region = region
        self._origin = str(url.origin())
        self._host = url.host_port_subcomponent or ""
        self._path = url.raw_path.rstrip("/")

    async def list_page(self, query: Query) -> tuple[Page, str | None]:
        params = {"list-type": "2", "encoding-type": "url", "prefix": query.prefix, "max-keys": str(query.limit)}
        if query.after is None:
            params["delimiter"] = "/"
        if query.cursor:
            params["continuation-token"] = query.cursor
        elif query.after and query.after != query.prefix:
            params["start-after"] = query.after
        try:
            page, token = s3_xml.parse_listing(await self._call("GET", "", params, {}, read_document))
        except _NoSuchKey:
            if query.after and not query.cursor and (dots := _DOT_SEGMENT.search(query.after, len(query.prefix))):
                # MinIO refuses to start at a key it could not store. The caller drops the keys that come too early.
                return await self.list_page(replace(query, after=query.after[: dots.start()]))
            if query.cursor or query.after not in (None, query.prefix):
                raise StokerError("the store refused to continue a listing") from None
            return Page(), None
        return page, unquote(token) if token and self._profile.oss else token  # OSS encodes the token like a key

    async def stat(self, key: str) -> StoredObject | None:
        async def receive(response: ClientResponse) -> StoredObject:
            return describe(key, response)

        if len(key.encode()) > MAX_KEY_BYTES:
            return None
        try:
            return await self._call("HEAD", key, {}, {}, receive)
        except _NoSuchKey:
            return None

    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes | bytearray:
        async def receive(response: ClientResponse) -> bytes:
            if etag(response) != stored.version:  # not every store honours If-Match
                raise _NoSuchKey
            return await read_range(response, stored, offset, length)

        if not stored.version:
            raise StokerError(f"the store gives no ETag for {stored.key!r}, so a read could mix versions")
        headers = {"if-match": f'"{stored.version}"', **range_header(stored, offset, length)}
        try:
            block = await self._read_block(stored, offset, length, headers)
            return block or await self._call("GET", stored.key, {}, headers, receive)
        except _NoSuchKey:
            version_id = await self._older_version(stored)
        try:
            return await self._call("GET", stored.key, {"versionId": version_id}, headers, receive)
        except (_NoSuchKey, AccessDenied):
            raise gone(stored) from None

    async def _read_block(
        self, stored: StoredObject, offset: int, length: int, headers: dict[str, str]
    ) -> bytearray | None:
        if not (client := self._transport.block_client(self._origin)):
            return None
        keys, region, path = await self._profile.supply.get(), self._region, f"{self._path}/{quote(stored.key)}"
        signed = sign(keys, region, self._service, "GET", self._host, path, "") if keys else {}
        if not (reply := await client.get(path, headers | signed, length)):
            return None
        if reply.status not in (200, 206):
            raise await self._refusal("GET", stored.key, keys, region, reply)
        self._was_admitted = True
        if etag(reply) != stored.version:
            raise _NoSuchKey
        if reply.status == 206 or length != stored.size:
            check_range(reply.headers.get("content-range", ""), stored, offset, length)
        return reply.body

    async def _older_version(self, stored: StoredObject) -> str:
        params = {"versions": "", "encoding-type": "url", "prefix": stored.key, "max-keys": "100"}
        try:
            found = s3_xml.find_version(await self._call("GET", "", params, {}, read_document), stored)
        except (StokerError, _NoSuchKey):  # many stores and policies have no version listing
            found = None
        if not found:
            raise gone(stored)
        return found

    async def close(self) -> None:
        await self._transport.close()

    async def _send(
        self, method: str, key: str, params: dict[str, str], headers: dict[str, str], body: bytes | None = None
    ) -> Answer | None:
        async def receive(response: ClientResponse) -> Answer:
            return Answer(response.headers, await read_document(response))

        try:
            return await self._call(method, key, params, headers, receive, body)
        except _NoSuchKey:
            return None

    async def _call(
        self,
        method: str,
        key: str,
        params: dict[str, str],
        headers: dict[str, str],
        receive: Callable[[ClientResponse], Awaitable[T]],
        body: bytes | None = None,
    ) -> T:
        keys, region = await self._profile.supply.get(), self._region
        path = f"{self._path}/{quote(key)}" if key else self._path or "/"
        query = query_string(params)
        if keys:
            headers = headers | sign(
                keys, region, self._service, method, self._host, path, query, None if body is None else headers
            )
        url = f"{self._origin}{path}?{query}" if query else self._origin + path
        async with self._transport.request(method, url, headers, body=body) as response:
            if response.status in (200, 204, 206):
                self._was_admitted = True
                return await receive(response)
            named = {name.lower(): value for name, value in response.headers.items()}
            reply = Reply(response.status, named, bytearray(await read_document(response)))
        raise await self._refusal(method, key, keys, region, reply)

    async def _refusal(self, method: str, key: str, keys: Keys | None, region: str, reply: Reply) -> Exception:
        status, (code, home) = reply.status, s3_xml.parse_error(bytes(reply.body))
        code = code or reply.headers.get("x-minio-error-code", "")
        home = reply.headers.get("x-amz-bucket-region", home)
        if status in (301, 307, 400) and home != region and REGION.fullmatch(home):
            self._move_to(home)
            return Unavailable(f"the bucket is in region {home}, not {region}")
        if code in _IMPOSSIBLE_NAME or code == "NoSuchKey" or (key and status in (412, 416)):
            return _NoSuchKey()
        if key and status == 404 and code != "NoSuchBucket":
            return _NoSuchKey()
        # An answer to HEAD has no body to tell expired keys from other refusals.
        suspect = code in _EXPIRED or code in _BAD_KEYS or (method == "HEAD" and status in (400, 403))
        if suspect and await self._profile.supply.renew(keys):
            return Unavailable(f"the store refused the credentials ({code or status})")
        if method == "HEAD" and status == 400 and keys:
            await self.list_page(Query(key, limit=1))  # whose refusal has a body
        return self._failure(status, code, keys)

    def _failure(self, status: int, code: str, keys: Keys | None) -> StokerError:
        if code in ("NoSuchBucket", "InvalidBucketName"):
            return no_bucket(self._profile.bucket)
        if code in _EXPIRED:
            return (_Expired if self._was_admitted else AccessDenied)(f"the credentials have expired ({code})")
        if code in _BAD_KEYS:
            return AccessDenied(f"the store refused the credentials ({code})")
        if code == "RequestTimeTooSkewed":
            return AccessDenied("this machine's clock is too far from the store's (RequestTimeTooSkewed)")
        if status in (301, 307):
            return StokerError("the bucket is in another region, which this endpoint does not serve")
        if code in ("RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "OperationAborted"):
            return Unavailable(f"the store is failing or busy ({code})")
        return status_failure(status, code, anonymous=keys is None)
