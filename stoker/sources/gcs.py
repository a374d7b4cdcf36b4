"""Google Cloud Storage, through its JSON API. A version is a generation.

gcsfs supplies the credentials. Its own requests would hide a response's status and range, and block the loop on a
token refresh.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from urllib.parse import quote

import msgspec
from aiohttp import ClientResponse

from stoker.api.errors import NotFound, Unavailable
from stoker.api.objects import StoredObject
from stoker.sources.answers import read_document, read_json, read_range, status_failure
from stoker.sources.base import Page
from stoker.sources.gcs_credentials import authorization
from stoker.sources.settings import Settings
from stoker.sources.store import SECOND, Query, Store, gone, no_bucket
from stoker.sources.transport import Transport, query_string, range_header
from stoker.sources.xml_writer import Answer, GcsWriter

_FIELDS = "name,size,generation,timeCreated"


class _Item(msgspec.Struct, rename="camel"):
    name: str
    size: int
    generation: int
    time_created: datetime

    def stored(self) -> StoredObject:
        return StoredObject(self.name, self.size, str(self.generation), int(self.time_created.timestamp()) * SECOND)


class _Listing(msgspec.Struct, rename="camel"):
    kind: str  # required, so that some other server's `{}` does not pass for an empty bucket
    items: list[_Item] = []
    prefixes: list[str] = []
    next_page_token: str = ""


def connect(settings: Settings) -> tuple[Store, str]:
    bucket, root = settings.bucket_and_root()
    return GcsStore(settings, bucket), root


class GcsStore(Store):
    ordered = True

    def __init__(self, settings: Settings, bucket: str) -> None:
        endpoint = settings.endpoint_url("STORAGE_EMULATOR_HOST", variable_scheme="http")
        self.name = f"gs+{endpoint / bucket}" if endpoint else f"gs://{bucket}"
        self._bucket = bucket
        self._origin = str(endpoint or "https://storage.googleapis.com")
        self._objects = f"/storage/v1/b/{bucket}/o"
        self._authorization = authorization(settings)
        self._transport = Transport(settings)
        self.writer = GcsWriter(bucket, self._send)

    async def list_page(self, query: Query) -> tuple[Page, str | None]:
        params = {
            "prefix": query.prefix,
            "maxResults": str(query.limit),
            "fields": f"kind,nextPageToken,prefixes,items({_FIELDS})",
            **({"delimiter": "/"} if query.after is None else {"startOffset": query.after}),
            **({"pageToken": query.cursor} if query.cursor else {}),
        }
        try:
            async with self._call("GET", self._objects, params, {}) as response:
                listing = await read_json(response, _Listing)
        except NotFound:
            raise no_bucket(self._bucket) from None
        return Page([item.stored() for item in listing.items], listing.prefixes), listing.next_page_token or None

    async def stat(self, key: str) -> StoredObject | None:
        if len(key.encode()) > 1024 or "\r" in key or "\n" in key:  # no object can have such a name
            return None
        try:
            async with self._call("GET", f"{self._objects}/{quote(key, safe='')}", {"fields": _FIELDS}, {}) as response:
                return (await read_json(response, _Item)).stored()
        except NotFound:
            return None

    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes:
        path = f"/download{self._objects}/{quote(stored.key, safe='')}"
        # Unless gzip is accepted, GCS inflates an object stored with that encoding and ignores the range.
        headers = {"accept-encoding": "gzip", **range_header(stored, offset, length)}
        try:
            async with self._call("GET", path, {"alt": "media", "generation": stored.version}, headers) as response:
                if response.headers.get("x-goog-generation", stored.version) != stored.version:
                    raise gone(stored)
                return await read_range(response, stored, offset, length)
        except NotFound:
            raise gone(stored) from None

    async def close(self) -> None:
        await self._transport.close()

    async def _send(
        self, method: str, key: str, params: dict[str, str], headers: dict[str, str], body: bytes | None = None
    ) -> Answer | None:
        """Through the XML API, as only that takes parts in parallel."""
        try:
            async with self._call(method, f"/{self._bucket}/{quote(key)}", params, headers, body) as response:
                return Answer(response.headers, await read_document(response))
        except NotFound:
            return None

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, params: dict[str, str], headers: dict[str, str], body: bytes | None = None
    ) -> AsyncIterator[ClientResponse]:
        token = await self._authorization.get()
        if token:
            headers = {**headers, "authorization": token}
        url = f"{self._origin}{path}?{query_string(params)}"
        async with self._transport.request(method, url, headers, body=body) as response:
            if response.status in (200, 204, 206):
                yield response
                return
        if response.status == 401 and await self._authorization.renew(token):
            raise Unavailable("the store refused the access token")
        raise status_failure(response.status, anonymous=not token)
