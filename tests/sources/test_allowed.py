"""What an administrator can allow a Dataset's author, and no more."""

import pytest

from stoker.api.errors import AccessDenied, BadInput, StokerError
from stoker.api.hosts import Hosts
from stoker.api.source_config import SourceConfig
from tests.sources.kinds import content, left_out, on, walk
from tests.stores.web import FakeWeb


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        (("https", "bucket.s3.amazonaws.com", 443), True),
        (("http", "MinIO.", 9000), True),
        (("https", "::1", 5), True),
        (("https", "amazonaws.com", 443), False),
        (("https", "notamazonaws.com", 443), False),
        (("http", "minio", 9001), False),
        (("http", "::1", 5), False),
    ],
)
def test_a_host_pattern_allows_what_it_says(url, allowed):
    assert Hosts(["*.amazonaws.com", " minio:9000 ", "https://[::1]/"]).allow(*url) == allowed


def test_a_pattern_with_a_path_is_refused():
    with pytest.raises(BadInput, match="is not a host"):
        Hosts(["minio:9000/bucket"])


async def test_no_request_goes_to_a_host_that_is_not_allowed_even_by_redirect(connect):
    with FakeWeb(public=True) as first, FakeWeb(public=True) as second:
        first.redirects["file"] = f"{second.endpoint}/file"
        second.put("file", b"content")
        for hosts in ((), (first.endpoint,)):
            with pytest.raises(AccessDenied, match=r"allow\.endpoints"):
                await content(await connect(first.config("file", hosts=hosts, credentials={})), "file")
        assert not second.requests
        source = await connect(first.config("file", hosts=(first.endpoint, second.endpoint), credentials={}))
        assert await content(source, "file") == b"content"


@on("s3")
async def test_the_nodes_identity_goes_only_where_it_is_granted_and_the_endpoint_is_listed(store, connect, monkeypatch):
    store.put("file", b"content")
    for name, value in store.credentials.items():
        monkeypatch.setenv(name, value)
    for grant in ({"hosts": (store.endpoint,)}, {"node_identity": True}):
        with pytest.raises(AccessDenied):
            await connect(store.config(credentials={}, **grant))
    assert not any("authorization" in request.headers for request in store.requests)
    source = await connect(store.config(credentials={}, node_identity=True, hosts=(store.endpoint,)))
    assert await content(source, "file") == b"content"


async def test_an_allowed_folder_cannot_be_left(connect, tmp_path):
    def config(root):
        return SourceConfig(uri=f"file://{tmp_path}/{root}", within=str(tmp_path / "allowed"))

    for name in ("allowed/set/file", "allowed/set/swapped/file", "allowed/beside", "private/file"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"content")
    for link, target in {"inside": "../beside", "out": "../../private", "out-file": "../../private/file"}.items():
        (tmp_path / "allowed/set" / link).symlink_to(target)
    source = await connect(config("allowed/set"))
    assert sorted(await walk(source)) == ["file", "inside", "swapped/file"]
    assert sorted(await left_out(source, "")) == ["out", "out-file"]
    assert await source.stat("out/file") is None
    listed = await source.stat("swapped/file")
    (tmp_path / "allowed/set/swapped").rename(tmp_path / "private/moved")
    (tmp_path / "allowed/set/swapped").symlink_to("../../private/moved")
    with pytest.raises(StokerError, match="permission denied"):
        await source.read(listed, 0, 7)
    for root in ("private", "allowed/../private", "allowed/%2e%2e/private", "allowed/set/out"):
        with pytest.raises(AccessDenied):
            await connect(config(root))
