"""Which stores a test runs on, and how tests read a source."""

import pytest

BUCKET_FAKES = ["s3", "oss", "gcs", "azure"]
FAKES = [*BUCKET_FAKES, "webhdfs", "http"]
ORDERED = ["minio", "s3", "oss", "gcs"]
FOLDERS = ["local", "hdfs", "fsspec", "webhdfs", "http", "http-plain"]
ALL = ["minio", *BUCKET_FAKES, *FOLDERS]


def on(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


async def level(source, prefix=""):
    """The keys and the prefixes directly below `prefix`."""
    pages = [page async for page in source.list_dir(prefix)]
    return sorted(o.key for page in pages for o in page.objects), sorted(p for page in pages for p in page.prefixes)


async def walk(source, prefix=""):
    found = {}
    async for page in source.list_dir(prefix):
        found |= {stored.key: stored for stored in page.objects}
        for below in page.prefixes:
            found |= await walk(source, below)
    return found


async def left_out(source, prefix=""):
    return {left.key: left.reason async for page in source.list_dir(prefix) for left in page.left_out}


async def keys_after(source, key):
    return [stored.key async for page in source.list_after(key) for stored in page.objects]


async def content(source, key):
    stored = await source.stat(key)
    return await source.read(stored, 0, stored.size)
