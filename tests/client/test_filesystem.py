"""`stoker://` against real workers."""

import asyncio
import errno
import multiprocessing
import pickle

import fsspec
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest

from stoker.client import endpoint
from tests.e2e.mounts import MIB, data
from tests.e2e.serving import Served
from tests.ports import free_port
from tests.stores.s3 import FakeS3


@pytest.fixture(scope="module")
def store():
    with FakeS3() as store:
        yield store


@pytest.fixture(scope="module")
def served(store, tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served"), store.uri(), "--writable", env=store.env) as served:
        yield served


def test_it_is_found_by_its_protocol_and_its_keys_in_the_environment(served, store, monkeypatch):
    store.put("env/a b.txt", b"one\ntwo\n")
    with pytest.raises(PermissionError, match="STOKER_DATASET_DATA"):
        fsspec.filesystem("stoker", skip_instance_cache=True).exists("data/env")
    for name, value in served.env.items():
        monkeypatch.setenv(name, f" {value}\r\n")
    with fsspec.open("stoker://data/env/a b.txt", "rt", skip_instance_cache=True) as file:
        assert list(file) == ["one\n", "two\n"]
    monkeypatch.setenv("STOKER_SECRET_ACCESS_KEY", "wrong")
    for ask in ("exists", "isfile", "isdir", "find", "glob"):  # none may take a refusal for an absence
        with pytest.raises(PermissionError, match="check the secret key"):
            getattr(fsspec.filesystem("stoker", skip_instance_cache=True), ask)("data/env")
    monkeypatch.setenv("STOKER_DATASET_DATA", f"http://reader:a%20secret%2Fof+ours@127.0.0.1:{served.port}/")
    assert fsspec.filesystem("stoker", skip_instance_cache=True).ls("stoker://data/env/", detail=False) == [
        "data/env/a b.txt"
    ]


def test_mistakes_name_their_cause(served, monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_PATIENCE_SECONDS", 0)
    with pytest.raises(ConnectionError, match=r"no answer from Stoker at http://127\.0\.0\.1"):
        fsspec.filesystem("stoker", **served.options | {"endpoint_url": f"127.0.0.1:{free_port()}"}).ls("data")
    served.fs.pipe("data/mistakes/file", b"")
    for call, path, error in [
        ("ls", "", ValueError),
        ("ls", "other", PermissionError),
        ("ls", "data/mistakes/none", FileNotFoundError),
        ("rm", "data/mistakes/none", FileNotFoundError),
        ("open", "data/mistakes", IsADirectoryError),
        ("mkdir", "data/mistakes", FileExistsError),
        ("rmdir", "data/mistakes", OSError),
    ]:
        with pytest.raises(error):
            getattr(served.fs, call)(path)


def test_slices_appends_parts_and_transactions(served):
    fs, content = served.fs, data(0, 17 * MIB)
    with fs.open("data/large", "wb", block_size=5 * MIB) as file:
        file.write(content)
    with fs.open("data/large", "ab") as file:
        file.write(b"more")
    content += b"more"
    for span in [(0, 0), (5, 9), (-6, None), (3, -2), (len(content), None), (None, None), (9, 5)]:
        assert fs.cat_file("data/large", *span) == content[slice(*span)]
    with pytest.raises(KeyError), fs.open("data/large", "wb") as file:
        file.write(bytes(17 * MIB))
        raise KeyError
    assert fs.cat("data/large") == content
    with fs.transaction:
        with fs.open("data/later", "wb") as file:
            file.write(b"later")
        assert not fs.exists("data/later")
    fs.mv("data/later", "data/moved")
    assert (fs.cat("data/moved"), fs.exists("data/later")) == (b"later", False)


def test_an_open_file_never_mixes_versions(served, store):
    store.put("changing", data(1, MIB))
    with served.fs.open("data/changing") as file:
        assert file.read(10) == data(1, MIB)[:10]
        for change in (lambda: store.put("changing", data(2, MIB)), lambda: store.delete("changing")):
            change()
            with pytest.raises(OSError) as failure:
                file.read()
            assert failure.value.errno == errno.ESTALE


async def test_coroutines(served):
    fs = fsspec.filesystem("stoker", asynchronous=True, **served.options)
    files = {f"data/async/{number}": data(number, 1000) for number in range(20)}
    await fs._pipe(files)
    assert await fs._cat("data/async/*") == files
    async with await fs.open_async("data/async/streamed", "wb") as file:
        await file.write(b"streamed")
    async with await fs.open_async("data/async/streamed") as file:
        file.seek(2)
        assert await file.read(4) == b"ream"
    await fs._rm("data/async", recursive=True)
    assert await asyncio.gather(fs._exists("data/async"), fs._find("data/async")) == [False, []]


def test_forks_share_a_file_system_and_an_open_file_with_their_parent(served):
    fs, files = served.fs, {f"data/forks/{number}": data(number, 300_000) for number in range(8)}
    fs.pipe(files)
    held = fs.open("data/forks/0")

    def read_all():
        for _ in range(5):
            assert fs.cat(list(files)) == files
            assert all(fs.cat_file(path) == content for path, content in files.items())
        assert held.read() == files["data/forks/0"]

    forks = [multiprocessing.get_context("fork").Process(target=read_all, daemon=True) for _ in range(3)]
    for fork in forks:
        fork.start()
    read_all()
    for fork in forks:
        fork.join(60)
    assert [fork.exitcode for fork in forks] == [0] * 3
    assert pickle.loads(pickle.dumps(fs)).cat_file("data/forks/1") == files["data/forks/1"]


def test_pyarrow_writes_and_scans(served):
    table = pa.table({"n": range(100_000), "side": ["left", "right"] * 50_000})
    pyarrow.parquet.write_to_dataset(table, "data/table", partition_cols=["side"], filesystem=served.fs)
    found = pyarrow.dataset.dataset("data/table", filesystem=served.fs, partitioning="hive")
    assert found.to_table().sort_by("n") == table
