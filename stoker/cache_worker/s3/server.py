"""Takes S3's requests, in path style, and finds the operation for each. A key opens one bucket."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from stoker.api.errors import NotFound, Refusal, StokerError
from stoker.cache_worker.s3 import listing, multipart, writing
from stoker.cache_worker.s3.call import Call
from stoker.cache_worker.s3.documents import S3Error, document, group, invalid, iso_time, tag, translated, unsupported
from stoker.cache_worker.s3.reading import get_object
from stoker.cache_worker.s3.signatures import verify
from stoker.cache_worker.worker import Worker
from stoker.protocol.addresses import listen
from stoker.protocol.s3_headers import JOB_HEADER, SNAPSHOT_HEADER
from stoker.protocol.worker_messages import LIVE

log = logging.getLogger(__name__)

MAX_REQUESTS = 1024
"""In progress, for each bucket."""
_MAX_PARAMETERS = 32
_MAX_JOB = 128
_IDLE_SECONDS = 300
_NOT_KEPT = (
    "if-",
    "x-amz-server-side-encryption",
    "x-amz-object-lock",
    "x-amz-tagging",
    "x-amz-write-offset",
    "x-amz-rename",
)
"""Headers of a write that promise what Stoker cannot, so that ignoring them would mislead."""

Operation = Callable[[Call], Awaitable[web.StreamResponse]]


async def serve_s3(worker: Worker, address: str) -> None:
    sock, endpoint = listen(address, "S3 clients"), _Endpoint(worker)
    await worker.configured.wait()
    server = web.Server(
        endpoint.handle,
        access_log=None,
        auto_decompress=False,
        keepalive_timeout=_IDLE_SECONDS,
        max_line_size=32 * 1024,
        read_bufsize=1 << 20,
        logger=_quiet_logger(),
    )
    runner = web.ServerRunner(server, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, sock, backlog=4096).start()
        while True:
            await asyncio.sleep(10)
            endpoint.tidy()
    finally:
        await runner.cleanup()


def _quiet_logger() -> logging.Logger:
    """aiohttp quotes a malformed request, which may hold a signature, and anyone can send one."""
    logger = logging.getLogger(f"{__name__}.http")
    logger.disabled = True
    return logger


class _Endpoint:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._busy = Counter[str]()
        self._listings: defaultdict[str, listing.Listings] = defaultdict(listing.Listings)

    def tidy(self) -> None:
        self._busy = +self._busy
        for key, listings in list(self._listings.items()):
            listings.tidy()
            if key not in self._worker.keys:
                del self._listings[key]

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        call = None
        try:
            return await self._run(call := self._admit(request))
        except (ConnectionError, TimeoutError):  # the client's
            failure = S3Error(400, "RequestTimeout", "the connection went silent")
        except (S3Error, StokerError, Refusal) as error:
            failure = translated(error)
            if call and isinstance(error, StokerError) and failure.status >= 410:
                call.books.activity.errors += 1
                log.warning("%s of %s/%s failed: %s", request.method, call.bucket, call.key, error)
        except Exception as error:
            log.exception("an S3 request failed")
            failure = S3Error(500, "InternalError", f"internal error: {type(error).__name__}")
        response = failure.response()
        if request.body_exists:  # it may not have been sent, and must not be taken for the next request
            response.force_close()
        return response

    def _admit(self, request: web.BaseRequest) -> Call:
        path, _, text = request.raw_path.partition("?")
        try:
            query = parse_qsl(text, keep_blank_values=True, errors="strict", max_num_fields=_MAX_PARAMETERS)
            bucket, _, key = unquote(path, errors="strict").removeprefix("/").partition("/")
            request.raw_path.encode()
        except ValueError:
            raise invalid("the URL is not UTF-8, or has too many parameters") from None
        signed = verify(request, query, self._worker.keys)
        name, _, snapshot = bucket.partition(".")
        if bucket and name != signed.key.bucket:
            raise S3Error(403, "AccessDenied", f"these keys open only {signed.key.bucket}; use path-style addressing")
        try:
            dataset = self._worker.dataset(signed.key.dataset)
        except NotFound as error:
            raise S3Error(404, "NoSuchBucket", str(error)) from None
        own = {name: value for name, value in query if name != "x-id" and not name.lower().startswith("x-amz-")}
        if own.get("versionId") == "null":
            del own["versionId"]
        return Call(request, signed, dataset, bucket, snapshot, key, own, self._worker.config.runtime.secret)

    async def _run(self, call: Call) -> web.StreamResponse:
        operation, key = self._operation(call), call.signed.key.id
        if self._busy[key] >= MAX_REQUESTS:
            raise S3Error(503, "SlowDown", f"this worker has {MAX_REQUESTS} requests for the bucket in progress")
        self._busy[key] += 1
        try:
            return await operation(call)
        finally:
            self._busy[key] -= 1

    def _operation(self, call: Call) -> Operation:
        """Any other parameter may name another operation: `PUT ?tagging` must not replace the object."""
        method, named = call.request.method, sorted(call.query)
        if method not in ("GET", "HEAD"):
            for header in map(str.lower, call.request.headers):
                if header.startswith(_NOT_KEPT):
                    raise unsupported(f"{header} on a write")
        match "object" if call.key else "bucket" if call.bucket else "service", method, named:
            case "object", "GET" | "HEAD", []:
                return get_object
            case "object", "PUT", []:
                return writing.put_object
            case "object", "DELETE", []:
                return writing.delete_object
            case "object", "POST", ["uploads"]:
                return multipart.begin_upload
            case "object", "PUT", ["partNumber", "uploadId"]:
                return multipart.put_part
            case "object", "POST", ["uploadId"]:
                return multipart.complete_upload
            case "object", "DELETE", ["uploadId"]:
                return multipart.abort_upload
            case "bucket", "GET", _ if listing.PARAMETERS.issuperset(named):
                return self._listings[call.signed.key.id].answer
            case "bucket", "GET", ["location" | "versioning"]:
                return _nothing_set
            case "bucket", "HEAD" | "PUT", []:  # many clients make their bucket before they write
                return _head_bucket
            case "bucket", "POST", ["delete"]:
                return writing.delete_objects
            case "service", "GET", _:
                return _list_buckets
        raise unsupported(f"{method} with {', '.join(named) or 'no parameters'} here")


async def _head_bucket(call: Call) -> web.Response:
    if len(job := call.request.headers.get(JOB_HEADER, "")) > _MAX_JOB or not job.isascii():
        raise invalid(f"a job's name has at most {_MAX_JOB} ASCII characters")
    shown = (await call.names(job)).id
    return web.Response(headers={"x-amz-bucket-region": "us-east-1", SNAPSHOT_HEADER: "" if shown == LIVE else shown})


async def _nothing_set(call: Call) -> web.Response:
    return document("LocationConstraint" if "location" in call.query else "VersioningConfiguration", [])


async def _list_buckets(call: Call) -> web.Response:
    bucket = group("Bucket", tag("Name", call.signed.key.bucket), tag("CreationDate", iso_time(0)))
    return document("ListAllMyBucketsResult", [group("Owner", tag("ID", "stoker")), group("Buckets", bucket)])
