import multiprocessing

import pytest

from benchmarks.failure import RunFailed
from benchmarks.generated import images
from benchmarks.samples import FolderSamples
from benchmarks.trainer import train

DATA = images(75)


@pytest.fixture
def folder(tmp_path):
    DATA.write(tmp_path)
    yield tmp_path
    assert not multiprocessing.active_children()


def test_the_accelerator_is_given_every_file_in_every_epoch(folder):
    epochs = train(FolderSamples(folder), DATA, epochs=2, loaders=2)
    assert [epoch.busy_seconds for epoch in epochs] == pytest.approx([0.15, 0.15])
    assert all(epoch.seconds >= epoch.busy_seconds + epoch.listing_seconds for epoch in epochs)


def test_one_wrong_bit_fails_the_run(folder):
    path = folder / DATA.key(40)
    data = bytearray(path.read_bytes())
    data[77_777] ^= 1
    path.write_bytes(data)
    with pytest.raises(RunFailed, match=f"wrong bytes in .*{DATA.key(40)}"):
        train(FolderSamples(folder), DATA, epochs=1, loaders=1)


def test_a_short_listing_fails_the_run(folder):
    (folder / DATA.key(0)).unlink()
    with pytest.raises(RunFailed, match="the listing has 74 files"):
        train(FolderSamples(folder), DATA, epochs=1, loaders=1)


def test_a_cut_padded_or_misplaced_file_does_not_match(folder):
    data = (folder / DATA.key(1)).read_bytes()
    assert DATA.matches(DATA.key(1), data)
    assert not any(DATA.matches(DATA.key(1), wrong) for wrong in (b"", data[:-1], data + b"\0"))
    assert not DATA.matches(DATA.key(2), data)
