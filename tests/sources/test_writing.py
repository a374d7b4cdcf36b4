"""What every store that can be written to must do."""

import stat

import pytest

from stoker.api.errors import BadInput, VersionGone
from stoker.api.objects import Details
from stoker.sources import writer as writer_module
from stoker.sources.registry import open_source
from stoker.sources.writing import Part, from_metadata
from tests.sources.kinds import BUCKET_FAKES, content, level, on

MIB = 1 << 20
DETAILS = Details(stat.S_IFREG | 0o751, 1_700_000_000_123_456_789)
writable = on("minio", *BUCKET_FAKES, "local")


@pytest.fixture
async def source(store, connect):
    store.put("root/first", b"1")
    return await connect(store.config("root", writable=True))


def same_version(one, other):
    return (one.key, one.size, one.version) == (other.key, other.size, other.version)


@writable
@pytest.mark.parametrize("key", ["a/b", "sp ace+%2F?#&<é>"])
async def test_what_is_put_has_the_version_that_a_listing_gives_and_keeps_its_details(source, key):
    writer = source.writer(key)
    for data in (b"", b"bytes"):
        stored = await writer.put(key, data, DETAILS)
        head = await writer.head(key)
        assert same_version(stored, await source.stat(key))
        assert same_version(stored, head.stored)
        assert (head.details, await content(source, key)) == (DETAILS, data)
    for _ in range(2):
        await writer.delete(key)
    assert await writer.head(key) is None


@writable
async def test_a_copy_is_of_one_version_and_can_replace_the_details(source):
    writer = source.writer("")
    first = await writer.put("a b", b"old", Details())
    copy = await writer.copy(await writer.copy(first, "copy", Details()), "copy", DETAILS)
    assert same_version(copy, await source.stat("copy"))
    assert ((await writer.head("copy")).details, await content(source, "copy")) == (DETAILS, b"old")
    await writer.put("a b", b"newer", Details())
    with pytest.raises(VersionGone):
        await writer.copy(first, "late", Details())


@writable
async def test_parts_are_unseen_until_they_are_completed_in_order(source):
    writer, pieces = source.writer(""), {Part(7, 5 * MIB, 3): b"end", Part(1, 0, 5 * MIB): bytes(5 * MIB)}
    upload, abandoned = await writer.begin("large", DETAILS), await writer.begin("never", DETAILS)
    tags = {part: await writer.put_part(upload, part, data) for part, data in pieces.items()}
    assert await level(source) == (["first"], [])
    await writer.abort(abandoned)
    assert same_version(await writer.complete(upload, tags, DETAILS), await source.stat("large"))
    assert ((await writer.head("large")).details, await content(source, "large")) == (DETAILS, bytes(5 * MIB) + b"end")


@writable
async def test_an_empty_directory_exists_with_its_mode_until_it_is_deleted(source):
    writer, details = source.writer(""), Details(stat.S_IFDIR | 0o700, 5 * 10**9)
    await writer.put("empty/", b"", details)
    assert (await level(source), await source.is_dir("empty/")) == ((["first"], ["empty/"]), True)
    assert ((await writer.head("empty/")).details, await writer.head("empty")) == (details, None)
    await writer.delete("empty/")
    assert not await source.is_dir("empty/")


@on("minio", "s3")
async def test_a_large_object_is_copied_in_parts(source, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_COPY", 5 * MIB)
    writer, data = source.writer(""), bytes(range(256)) * 44_000
    await writer.copy(await writer.put("large", data, Details()), "copy", DETAILS)
    assert await content(source, "copy") == data


@on("http", "webhdfs")
def test_other_stores_say_that_they_cannot_be_written_to(store):
    with pytest.raises(BadInput, match="cannot be writable"):
        open_source(store.config(writable=True))


@pytest.mark.parametrize(
    ("mode", "mtime", "expected"),
    [
        ("33261", "12", Details(0o100755, 12 * 10**9)),
        ("100755", "1.5", Details(0o100755, 15 * 10**8)),
        ("-1", "NaN", Details()),
        ("rwx", "1e400", Details()),
    ],
)
def test_metadata_of_other_clients_is_understood_or_ignored(mode, mtime, expected):
    assert from_metadata({"mode": mode, "mtime": mtime}, "") == expected
