"""A failing store gives the right answer late, or an error: never wrong bytes, a false not-found or a short listing."""

import asyncio
import traceback
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from stoker.api.errors import AccessDenied, StokerError, Unavailable, VersionGone
from stoker.sources import rooted, transport
from stoker.sources.registry import open_source
from tests.ports import free_port
from tests.sources.kinds import BUCKET_FAKES, FAKES, content, level, on

DATA = bytes(range(256)) * 400


@pytest.fixture
async def source(store, connect, monkeypatch):
    monkeypatch.setattr(transport, "SILENCE_TIMEOUT", 1.0)
    store.put("d/file", DATA)
    opened = await connect(store.config())
    store.requests.clear()
    return opened


@on(*FAKES)
@pytest.mark.parametrize("fault", [429, 499, 500, 503, "cut"])
async def test_a_passing_fault_is_retried(store, source, fault):
    for op in ("LIST", "HEAD", "GET"):
        store.fail(fault, op=op, times=2)
    assert await level(source) == ([], ["d/"])
    assert await content(source, "d/file") == DATA
    assert store.count("GET") == 3


@on(*BUCKET_FAKES, "webhdfs")
async def test_a_proxys_page_is_not_taken_for_the_object(store, source):
    for op in ("HEAD", "GET"):
        store.fail("garbage", op=op, times=1)
    assert await content(source, "d/file") == DATA


@on("s3")
async def test_a_silent_request_is_given_up_and_retried(store, source):
    store.fail("silence", op="GET", times=1)
    assert await content(source, "d/file") == DATA


@on(*BUCKET_FAKES, "http")
@pytest.mark.parametrize("fault", ["ignore-range", "wrong-range"])
async def test_a_mishandled_range_never_gives_wrong_bytes(store, source, fault):
    store.fail(fault, op="GET", times=1)
    assert await source.read(await source.stat("d/file"), 1001, 500) == DATA[1001:1501]


@on("s3", "azure")
async def test_a_store_that_ignores_the_condition_is_caught(store, source):
    stored = await source.stat("d/file")
    store.put("d/file", DATA[::-1])
    store.fail("ignore-condition")
    with pytest.raises(VersionGone):
        await source.read(stored, 0, 10)


@on(*FAKES)
async def test_an_object_replaced_during_a_read_is_gone(store, source):
    stored = await source.stat("d/file")
    store.fail("silence", op="GET", times=1)
    read = asyncio.create_task(source.read(stored, 0, 10))
    while not (store.count("GET") or read.done()):
        await asyncio.sleep(0.005)
    store.put("d/file", DATA[::-1])
    store.heal()
    with pytest.raises(VersionGone):
        await read


@on(*FAKES)
@pytest.mark.parametrize(("status", "error"), [(503, Unavailable), (401, AccessDenied)])
async def test_a_lasting_failure_is_never_taken_for_not_found(store, source, monkeypatch, status, error):
    monkeypatch.setattr(rooted, "PATIENCE", 0.03)
    stored = await source.stat("d/file")
    store.fail(status)
    for call in (source.stat("d/file"), source.is_dir("d/"), level(source, "d/"), source.read(stored, 0, 1)):
        with pytest.raises(error):
            await call


@on(*BUCKET_FAKES, "webhdfs")
@pytest.mark.parametrize("fault", [503, "cut", "garbage"])
async def test_a_listing_resumes_at_the_page_that_failed(store, source, fault):
    keys = [f"many/{n}" for n in range(9)]
    for key in keys:
        store.put(key)
    store.fail(fault, op="LIST", after=1, times=1)
    assert await level(source, "many/") == (keys, [])
    assert store.count("LIST") == 4


@on(*BUCKET_FAKES, "webhdfs")
async def test_a_listing_that_cannot_go_on_fails(store, source):
    for n in range(9):
        store.put(f"many/{n}")
    store.fail(404, op="LIST", after=1)
    with pytest.raises(StokerError):
        await level(source, "many/")


@on("s3", "oss", "gcs")
async def test_requests_are_not_wasted(store, connect):
    for n in range(9):
        store.put(f"r/{n}", b"x")
    source = await connect(store.config("r"))
    async with aclosing(source.list_after("")) as pages:
        await source.read((await anext(pages)).objects[0], 0, 1)
    assert [request.op for request in store.requests] == ["LIST", "LIST", "GET"]


@on(*FAKES)
async def test_check_gives_up_on_a_silent_store(store, connect, monkeypatch):
    monkeypatch.setattr(rooted, "CHECK_TIMEOUT", 0.05)
    store.fail("silence")
    with pytest.raises(Unavailable, match="no answer"):
        await connect(store.config())


@on(*FAKES)
async def test_check_names_an_unreachable_endpoint(store, connect, monkeypatch):
    monkeypatch.setattr(rooted, "CHECK_PATIENCE", 0.01)
    store.port = free_port()
    store.endpoint = f"http://127.0.0.1:{store.port}"
    with pytest.raises(Unavailable, match=f"cannot reach .*:{store.port}: Connection refused"):
        await connect(store.config())


@on("minio", *FAKES)
async def test_check_says_when_there_are_no_credentials(store, connect):
    with pytest.raises(AccessDenied, match="no credentials"):
        await connect(store.config(credentials={}))


@on(*BUCKET_FAKES, "http")
async def test_public_data_needs_no_credentials(store, connect):
    store.public = True
    store.put("a", b"x")
    assert await content(await connect(store.config(credentials={})), "a") == b"x"


@on("minio", *FAKES)
async def test_bad_credentials_are_named_but_not_shown(store, connect):
    config = store.config()
    *_, secret_name = config.credentials
    with pytest.raises(AccessDenied, match="credentials") as caught:
        await connect(replace(config, credentials={**config.credentials, secret_name: "WrongSecret0"}))
    assert "WrongSecret0" not in str(caught.value)


@on(*FAKES)
@pytest.mark.parametrize("fault", [400, 403, 500, "cut"])
async def test_no_credential_appears_in_an_error_or_identity(store, source, monkeypatch, fault):
    monkeypatch.setattr(rooted, "PATIENCE", 0.01)
    stored = await source.stat("d/file")
    store.fail(fault, op="GET")
    with pytest.raises(StokerError) as caught:
        await source.read(stored, 0, 100)
    shown = "".join(traceback.format_exception(caught.value)) + open_source(store.config()).identity
    *_, secret = store.config().credentials.values()
    assert secret not in shown
    assert "\n" not in str(caught.value)
