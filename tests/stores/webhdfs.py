"""A WebHDFS name node, which sends readers on to a data node."""

from urllib.parse import unquote

from aiohttp import web

from stoker.api.source_config import SourceConfig
from tests.stores.fake import FakeStore

TOKEN = "test-delegation-token"
_OPS = {"LISTSTATUS_BATCH": "LIST", "GETFILESTATUS": "HEAD", "OPEN": "REDIRECT"}


class FakeWebHDFS(FakeStore):
    def config(self, root="", **changes):
        credentials = {"HDFS_DELEGATION_TOKEN": TOKEN}
        return SourceConfig(**{"uri": f"webhdfs://127.0.0.1:{self.port}/{root}", "credentials": credentials, **changes})

    def classify(self, http):
        key = unquote(http.rel_url.raw_path.removeprefix("/webhdfs/v1/"))
        return "GET" if "namenoderpcaddress" in http.query else _OPS[http.query["op"]], key

    def error(self, status, code):
        if status == 503:  # Hadoop's way of saying "not now"
            status, code = 403, "StandbyException"
        return web.json_response({"RemoteException": {"exception": code}}, status=status)

    def answer(self, http, request):
        key, query = request.key, request.query
        if query.get("delegation") != TOKEN and query.get("user.name") != "trainer":
            return self.error(403, "AccessControlException")
        blob = self.objects.get(key)
        prefix = f"{key}/" if key else ""
        names = sorted({name[len(prefix) :].partition("/")[0] for name in self.objects if name.startswith(prefix)})
        if key and blob is None and not (names and request.op in ("LIST", "HEAD")):
            return self.error(404, "FileNotFoundException")
        if request.op == "REDIRECT":
            return web.Response(
                status=307, headers={"Location": f"{self.endpoint}{http.raw_path}&namenoderpcaddress=n"}
            )
        if request.op == "GET":
            return web.Response(body=blob.data[int(query["offset"]) :][: int(query["length"])])
        if request.op == "HEAD":
            return web.json_response({"FileStatus": _status("", blob)})
        names = [name for name in names if name > query.get("startAfter", "")]
        entries = [_status("", blob)] if blob else [_status(name, self.objects.get(prefix + name)) for name in names]
        listing = {
            "partialListing": {"FileStatuses": {"FileStatus": entries[: self.page_size]}},
            "remainingEntries": len(entries[self.page_size :]),
        }
        return web.json_response({"DirectoryListing": listing})


def _status(name, blob):
    if blob is None:
        return {"pathSuffix": name, "type": "DIRECTORY", "length": 0, "modificationTime": 0, "fileId": 1}
    details = {"length": len(blob.data), "modificationTime": int(blob.mtime * 1000), "fileId": blob.generation}
    return {"pathSuffix": name, "type": "FILE", **details}
