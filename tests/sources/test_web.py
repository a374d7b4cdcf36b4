import pytest

from stoker.api.errors import StokerError
from stoker.sources import answers
from tests.sources.kinds import content, left_out, level, on
from tests.stores.web import FakeWeb

pytestmark = on("http")


async def test_an_index_counts_only_links_directly_below_it(store, connect):
    for key in ("r/a", "r/d/b", "outside"):
        store.put(key)
    store.extra_links = ["/outside", "d/b", "d", "./a#top", f"{store.endpoint}/r/a", "//far.stores.test/r/c", "%2E%2E/"]
    store.extra_links += ["http://[", "dead"]
    source = await connect(store.config("r"))
    assert await level(source) == (["a"], ["d/"])
    assert list(await left_out(source)) == ["dead"]


async def test_credentials_do_not_follow_a_redirect_to_another_server(store, connect):
    with FakeWeb(public=True) as mirror:
        mirror.put("blob", b"weights")
        store.redirects["model.bin"] = f"{mirror.endpoint}/blob"
        assert await content(await connect(store.config("model.bin")), "model.bin") == b"weights"
        assert not any("authorization" in request.headers for request in mirror.requests)


async def test_a_signed_url_keeps_its_query_and_needs_no_head(store, connect):
    store.public = True
    store.put("a", b"content")
    store.fail(403, op="HEAD")
    source, other = [await connect(store.config(uri=f"{store.endpoint}/a?sig={n}%2B", credentials={})) for n in (1, 2)]
    assert await content(source, "a") == b"content"
    assert store.requests[-1].query == {"sig": "1+"}
    assert source.identity != other.identity


async def test_a_login_can_be_part_of_the_url(store, connect):
    store.put("a", b"x")
    uri = store.endpoint.replace("://", "://trainer:test%20pass%3Aword@")
    assert await content(await connect(store.config(uri=uri, credentials={})), "a") == b"x"


async def test_a_file_whose_changes_cannot_be_seen_is_refused(store, connect):
    store.validators = []
    store.put("a", b"x")
    assert "neither ETag nor Last-Modified" in (await left_out(await connect(store.config())))["a"]
    with pytest.raises(StokerError, match="neither ETag nor Last-Modified"):
        await connect(store.config("a"))


async def test_without_ranges_only_the_start_of_a_file_can_be_read(store, connect, monkeypatch):
    monkeypatch.setattr(answers, "MAX_SKIP", 4)
    store.ranges = False
    store.put("a", b"content")
    source = await connect(store.config())
    with pytest.raises(StokerError, match="ignores ranges"):
        await source.read(await source.stat("a"), 5, 1)
