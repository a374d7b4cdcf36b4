"""A worker without peers preloads small files by the batch, through its further process."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stoker.protocol.config import TierConfig
from tests.e2e.mounts import MIB, STOKER, disk_use, epoch, fill, stoker
from tests.polling import until


@pytest.fixture
def node(cluster):
    cluster.processes = 2
    return cluster.add()[0]


def start(node):
    """Its mount, once the further process has been given the peers' listener, and so is in use."""
    node.cluster.start()
    folder = node.mount()
    folder.sealed()
    (lane,) = until(node.children)
    until(lambda: _sockets(lane) & _sockets(node.process.pid))
    return folder


def _sockets(pid):
    links = set()
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(os.readlink(path))
    return {link for link in links if link.startswith("socket:")}


@contextlib.contextmanager
def preloading(folder):
    with subprocess.Popen([*STOKER, "preload", folder.path], stderr=subprocess.DEVNULL) as command:
        try:
            yield command
        finally:
            command.kill()


def test_readers_and_the_preload_take_each_file_from_the_store_once(node, s3):
    files = fill(s3, 600, 20_000) | fill(s3, 3, 600_000, "larger") | fill(s3, 3, 0, "empty")
    folder, s3.latency = start(node), 0.05
    with preloading(folder) as command, ThreadPoolExecutor(8) as loaders:
        until(lambda: s3.count("GET"))
        list(loaders.map(lambda seed: epoch(folder, files, seed), range(8)))
        assert command.wait(30) == 0
    assert s3.count("GET") == folder.status()["fetches"] == 603
    assert not list(node.folder.glob("cache/datasets/*/shared/objects/*/*.tmp"))


def test_the_files_outlive_the_worker(node, s3):
    files = fill(s3, 100, 20_000)
    folder = start(node)
    assert stoker("preload", folder.path).returncode == 0
    node.stop(signal.SIGKILL)
    node.cluster.start()
    epoch(node.mount(), files)
    assert s3.count("GET") == 100


def test_silent_reads_hold_up_neither_the_rest_of_their_batch_nor_its_readers(node, s3):
    files = fill(s3, 20, 1000, "a") | fill(s3, 100, 1000, "b")
    silent = list(files)[1:20:2]
    for key in silent:
        s3.fail("silence", op="GET", key=key)
    folder = start(node)
    with preloading(folder) as command:
        until(lambda: s3.count("GET") == 120)
        epoch(folder, {key: files[key] for key in files.keys() - silent})
        until(lambda: folder.status()["fetches"] == 110)
        assert (s3.count("GET"), command.poll()) == (120, None)
        s3.heal()
        assert command.wait(30) == 0
    epoch(folder, files)


def test_a_file_that_fails_is_named_and_the_rest_are_kept(node, s3):
    files = fill(s3, 100, 1000)
    s3.fail(403, op="GET", key="train/0040")
    folder = start(node)
    assert "1 of the files failed, first train/0040" in stoker("preload", folder.path).stderr
    s3.heal()
    before = s3.count("GET")
    epoch(folder, files)
    assert s3.count("GET") == before + 1


def test_a_process_that_dies_with_its_batches_fails_no_file(node, s3):
    files = fill(s3, 300, 1000)
    node.cluster.expected_logs.append("starting it again")
    s3.fail("silence", op="GET", times=100)
    folder = start(node)
    with preloading(folder) as command:
        until(lambda: s3.count("GET") >= 100)
        os.kill(node.children()[0], signal.SIGKILL)
        assert command.wait(30) == 0
    before = s3.count("GET")
    epoch(folder, files)
    assert s3.count("GET") == before


def test_batches_keep_to_the_budget_and_use_what_is_left_of_it(node, s3):
    files = fill(s3, 400, 100_000)
    node.tiers = [TierConfig(path=str(node.folder / "cache"), size=8 * MIB)]
    folder = start(node)
    assert "does not fit" in stoker("preload", folder.path).stderr
    assert 6 * MIB < disk_use(node.folder / "cache") <= 8 * MIB
    epoch(folder, files)
