"""The walk of a tree in S3's order, against sorting its keys."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.api.objects import DIRECTORY, Entry
from stoker.cache_worker.s3.keys import SnapshotKeys

TEXT = st.text("a-.0/", max_size=5)
PATHS = st.lists(st.sampled_from(["a", "a-", "a.a", "a0", "-", "0", "a--"]), min_size=1, max_size=3).map("/".join)


class Tree:
    def __init__(self, files):
        self.sizes = dict.fromkeys(files, 1)
        self.sizes |= {path[:at]: DIRECTORY for path in files for at, each in enumerate(path) if each == "/"}

    async def lookup(self, path):
        return Entry(path.rpartition("/")[2], self.sizes[path], 0, b"") if path in self.sizes else None

    async def list_dir(self, path, after, skip):
        entries = [await self.lookup(each) for each in self.sizes if each.rpartition("/")[0] == path]
        return sorted((entry for entry in entries if entry.name > after), key=lambda entry: entry.name)


@settings(max_examples=500, deadline=None)
@given(st.sets(PATHS, max_size=15), TEXT, TEXT, st.booleans())
def test_it_goes_on_from_any_key(files, prefix, after, recursive):
    tree = Tree(files)
    keys = [key for key, size in tree.sizes.items() if size != DIRECTORY and key.startswith(prefix)]
    rolled = keys if recursive else {prefix + "".join(key[len(prefix) :].partition("/")[:2]) for key in keys}

    async def walked():
        return [item.key async for item in SnapshotKeys(tree).walk(prefix, after, recursive)]

    assert asyncio.run(walked()) == sorted(key for key in rolled if key > after)
