"""Azure's Blob API. Shared Key signatures are checked with the Azure SDK's own signer."""

from base64 import b64encode
from types import SimpleNamespace
from urllib.parse import quote, unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from aiohttp import web
from azure.core.pipeline.transport import HttpRequest
from azure.storage.blob._shared.authentication import SharedKeyCredentialPolicy

from stoker.api.source_config import SourceConfig
from tests.stores.fake import FakeStore, from_token, to_token

ACCOUNT = "testaccount"
KEY = b64encode(b"test account key").decode()
SAS = "sv=2021-12-02&sp=rl&sig=test%2Bsignature%3D"
TOKEN = "test-entra-token"


class FakeAzure(FakeStore):
    bucket = "data"

    def __init__(self, *, public=False, **options):
        super().__init__(**options)
        self.public = public
        self.marked_folders = set()
        self.committed = {}

    def config(self, root="", **changes):
        credentials = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT, "AZURE_STORAGE_ACCOUNT_KEY": KEY}
        defaults = {"endpoint": f"{self.endpoint}/{ACCOUNT}", "credentials": credentials}
        return SourceConfig(**{"uri": f"az://{self.bucket}/{root}", **defaults, **changes})

    def mark_folder(self, key):
        self.marked_folders.add(key)
        self.put(key)

    def classify(self, http):
        if http.query.get("comp") == "list":
            return "LIST", http.query.get("prefix", "")
        return http.method, unquote(http.rel_url.raw_path.split("/", 3)[3])

    def error(self, status, code):
        return web.Response(status=status, headers={"x-ms-error-code": code})

    def answer(self, http, request):
        if "authorization" in request.headers or "sig" in request.query:
            if not self._authorised(http, request):
                return self.error(403, "AuthenticationFailed")
        elif not self.public:
            return self.error(404, "ResourceNotFound")
        if http.path.split("/")[2] != self.bucket:
            return self.error(404, "ContainerNotFound")
        if request.op == "LIST":
            return self._list(request.query)
        if request.op in ("PUT", "DELETE"):
            return self._write(request)
        if (blob := self.objects.get(request.key)) is None:
            return self.error(404, "BlobNotFound")
        if request.query.get("comp") == "blocklist":
            names = "".join(f"<Block><Name>{name}</Name></Block>" for name in self.committed.get(request.key, ()))
            return web.Response(text=f"<BlockList><CommittedBlocks>{names}</CommittedBlocks></BlockList>")
        headers = {"ETag": f'"0x{blob.generation:X}"', "Last-Modified": blob.http_date}
        if request.headers.get("if-match", headers["ETag"]) != headers["ETag"]:
            return self.error(412, "ConditionNotMet")
        if request.key in self.marked_folders:
            headers["x-ms-meta-hdi_isfolder"] = "true"
        return self.send(blob, request.headers.get("x-ms-range"), headers | blob.metadata)

    def _write(self, request):
        key, headers, data, step = request.key, request.headers, request.body, request.query.get("comp")
        metadata = {name: value for name, value in headers.items() if name.startswith("x-ms-meta-")}
        if step == "block":
            self.uploads.setdefault(key, {})[request.query["blockid"]] = data
            return web.Response(status=201)
        if step == "blocklist":
            if "if-match" in headers and headers["if-match"] != f'"0x{self.objects[key].generation:X}"':
                return self.error(412, "ConditionNotMet")
            blocks = self.committed.get(key, {}) | self.uploads.get(key, {})
            listed = [each.text for each in ElementTree.fromstring(data)]
            if not blocks.keys() >= set(listed):
                return self.error(400, "InvalidBlockList")
            self.committed[key] = {each: blocks[each] for each in listed}
            data = b"".join(self.committed[key].values())
        elif step == "metadata" or "x-ms-copy-source" in headers or request.op == "DELETE":
            url = headers.get("x-ms-copy-source")
            if (source := self.objects.get(unquote(url.split("/", 5)[5]) if url else key)) is None:
                return self.error(404, "BlobNotFound")
            if request.op == "DELETE":
                self.delete(key)
                self.marked_folders.discard(key)
                return web.Response(status=202)
            if headers["x-ms-source-if-match" if url else "if-match"] != f'"0x{source.generation:X}"':
                return self.error(412, "ConditionNotMet")
            data = source.data
        elif headers.get("x-ms-blob-type") != "BlockBlob":
            return self.error(400, "MissingRequiredHeader")
        self.uploads.pop(key, None)
        if "x-ms-meta-hdi_isfolder" in metadata:
            self.marked_folders.add(key)
        return web.Response(status=201, headers={"ETag": f'"0x{self.write(key, data, metadata).generation:X}"'})

    def _authorised(self, http, request):
        given = request.headers.get("authorization")
        if given is None or given.startswith("Bearer "):
            return given == f"Bearer {TOKEN}" or request.query.get("sig") == "test+signature="
        copy = HttpRequest(http.method, f"http://{http.host}{http.raw_path}", headers=dict(http.headers))
        context = SimpleNamespace(transport=None)
        SharedKeyCredentialPolicy(ACCOUNT, KEY).on_request(SimpleNamespace(http_request=copy, context=context))
        return copy.headers["Authorization"] == given

    def _list(self, query):
        start = from_token(query["marker"]) if "marker" in query else ""
        blobs, prefixes, following = self.page(query.get("prefix", ""), "/", start, int(query["maxresults"]))
        entries = [f"<BlobPrefix>{_name(prefix)}</BlobPrefix>" for prefix in prefixes]
        for key, blob in blobs:
            marked = key in self.marked_folders and query.get("include") == "metadata"
            entries.append(
                f"<Blob>{_name(key)}<Properties><Last-Modified>{blob.http_date}</Last-Modified>"
                f"<Etag>0x{blob.generation:X}</Etag><Content-Length>{len(blob.data)}</Content-Length></Properties>"
                f"<Metadata>{'<hdi_isfolder>true</hdi_isfolder>' if marked else ''}</Metadata></Blob>"
            )
        body = (
            f'\ufeff<?xml version="1.0" encoding="utf-8"?><EnumerationResults><Blobs>{"".join(entries)}</Blobs>'
            f"<NextMarker>{to_token(following) if following else ''}</NextMarker></EnumerationResults>"
        )
        return web.Response(body=body.encode())


def _name(key):
    return f"<Name>{escape(key)}</Name>" if key.isprintable() else f'<Name Encoded="true">{quote(key)}</Name>'
