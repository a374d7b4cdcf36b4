"""Azure Blob Storage and Data Lake Gen2, through the Blob REST API, since adlfs cannot pin a read to an ETag."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from email.utils import formatdate
from urllib.parse import quote, unquote
from xml.etree import ElementTree

from aiohttp import ClientResponse

from stoker.api.errors import NotFound, StokerError, Unavailable
from stoker.api.objects import StoredObject
from stoker.sources.answers import describe, etag, http_time, parse_xml, read_document, read_range, status_failure
from stoker.sources.azure_account import Account, find_account
from stoker.sources.azure_writer import FOLDER_MARKS, AzureWriter, is_folder
from stoker.sources.base import Page
from stoker.sources.settings import Settings
from stoker.sources.store import Query, Store, gone
from stoker.sources.transport import Transport, query_string, range_header
from stoker.sources.xml_writer import Answer

_HIDDEN = ("ResourceNotFound", "PublicAccessNotPermitted")


def connect(settings: Settings) -> tuple[Store, str]:
    authority, _, path = settings.rest.partition("/")
    container, _, host = authority.partition("@")
    container, root = replace(settings, rest=f"{container}/{path}").bucket_and_root()
    return AzureStore(find_account(settings, host), container, Transport(settings)), root


class _NoSuchBlob(Exception):
    pass


class AzureStore(Store):
    def __init__(self, account: Account, container: str, transport: Transport) -> None:
        self._url = account.url / container
        self.name = f"az+{self._url}"
        self._account = account
        self._transport = transport
        self.writer = AzureWriter(str(self._url), account.sas, self._send)

    async def list_page(self, query: Query) -> tuple[Page, tuple[str, set[str]] | None]:
        marker, shown = query.cursor or ("", set())
        params = {"restype": "container", "comp": "list", "include": "metadata", "delimiter": "/"}
        params |= {"prefix": query.prefix, "maxresults": str(query.limit), "marker": marker}
        async with self._call("GET", "", {name: value for name, value in params.items() if value}, {}) as response:
            root = parse_xml(await read_document(response), "EnumerationResults")
        objects, folders, last = [], set(), ""
        for item in root.iterfind("Blobs/*"):
            key = _name(item)
            last = max(last, key)
            if item.tag == "BlobPrefix":
                folders.add(key)
            elif any(m.tag.lower() in FOLDER_MARKS and m.text == "true" for m in item.iterfind("Metadata/*")):
                folders.add(key.removesuffix("/") + "/")
            else:
                size, version, modified = (
                    item.findtext(f"Properties/{tag}", "") for tag in ("Content-Length", "Etag", "Last-Modified")
                )
                objects.append(StoredObject(key, int(size), version.strip('"'), http_time(modified)))
        # A marked folder with content comes twice, as `d` and as `d/`, and a page may end between the two.
        pending = {folder for folder in folders | shown if not last or last.startswith(folder[:-1])}
        marker = root.findtext("NextMarker")
        return Page(objects, sorted(folders - shown - {query.prefix})), (marker, pending) if marker else None

    async def stat(self, key: str) -> StoredObject | None:
        head = await self._head(key)
        return None if head is None or is_folder(head.headers) else describe(key, head)

    async def is_dir(self, prefix: str) -> bool:
        return await super().is_dir(prefix) or (
            (head := await self._head(prefix[:-1])) is not None and is_folder(head.headers)
        )

    async def _head(self, key: str) -> ClientResponse | None:
        if not 0 < len(key) <= 1024:
            return None
        try:
            async with self._call("HEAD", key, {}, {}) as response:
                return response
        except _NoSuchBlob:
            return None

    async def read(self, stored: StoredObject, offset: int, length: int) -> bytes:
        headers = {f"x-ms-{name}": value for name, value in range_header(stored, offset, length).items()}
        try:
            async with self._call("GET", stored.key, {}, {**headers, "if-match": f'"{stored.version}"'}) as response:
                if etag(response) != stored.version:
                    raise gone(stored)
                return await read_range(response, stored, offset, length)
        except _NoSuchBlob:
            raise gone(stored) from None

    async def close(self) -> None:
        await self._transport.close()

    async def _send(
        self, method: str, key: str, params: dict[str, str], headers: dict[str, str], body: bytes | None = None
    ) -> Answer | None:
        if body is not None:
            headers = headers | {"content-length": str(len(body)), "content-type": "application/octet-stream"}
        try:
            async with self._call(method, key, params, headers, body) as response:
                return Answer(response.headers, await read_document(response))
        except _NoSuchBlob:
            return None

    @asynccontextmanager
    async def _call(
        self, method: str, key: str, params: dict[str, str], headers: dict[str, str], body: bytes | None = None
    ) -> AsyncIterator[ClientResponse]:
        account = self._account
        path = f"{self._url.raw_path}/{quote(key)}" if key else self._url.raw_path
        headers = {**headers, "x-ms-date": formatdate(usegmt=True), "x-ms-version": "2021-12-02"}
        token = await account.token.get()
        if authorization := account.shared_key(method, path, params, headers) if account.key else token:
            headers["authorization"] = authorization
        query = "&".join(filter(None, (query_string(params), account.sas)))
        async with self._transport.request(
            method, f"{self._url.origin()}{path}?{query}", headers, body=body
        ) as response:
            if response.status in (200, 201, 202, 206):
                yield response
                return
        status, code = response.status, response.headers.get("x-ms-error-code", "")
        anonymous = not (authorization or account.sas)
        if code == "ContainerNotFound":
            raise NotFound(f"container {self._url.name} does not exist")
        if anonymous and code in _HIDDEN:  # Azure does not tell strangers that a container exists
            status = 401
        if key and (status in (404, 412, 416) or code == "InvalidBlockList"):
            raise _NoSuchBlob
        if status == 401 and await account.token.renew(token):
            raise Unavailable("the store refused the access token")
        raise status_failure(status, code, anonymous=anonymous)


def _name(item: ElementTree.Element) -> str:
    name = item.find("Name")
    if name is None or not name.text:
        raise StokerError("the store's listing has an entry without a name")
    return unquote(name.text) if name.get("Encoded") == "true" else name.text
