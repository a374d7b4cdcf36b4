from types import SimpleNamespace

from stoker.cache_worker.filling import read_ahead
from stoker.cache_worker.filling.read_ahead import MAX_WINDOW, ReadAhead
from stoker.protocol.cache_files import BLOCK_SIZE


def windows(ahead, blocks, file=b"a", room=None):
    return [len(ahead.after(file, block, 10_000, room)) for block in blocks]


def test_a_sequential_reader_doubles_the_window_up_to_the_limit():
    assert windows(ReadAhead(), range(200)) == [0, 4, 8, 16] + [MAX_WINDOW] * 196


def test_the_window_starts_at_the_next_block_and_stops_at_the_end():
    ahead = ReadAhead()
    assert [list(ahead.after(b"a", block, 4, None)) for block in range(4)] == [[], [2, 3], [3], []]


def test_a_random_or_backward_reader_opens_no_window():
    assert not any(windows(ReadAhead(), [500, 7, 7, 90, 89, 88, 3000]))


def test_reading_a_block_again_does_not_widen_the_window():
    assert windows(ReadAhead(), [0, 1, 1, 1]) == [0, 4, 4, 4]


def test_interleaved_runs_in_one_file_each_get_a_window():
    assert windows(ReadAhead(), [0, 500, 1, 501, 2, 502]) == [0, 0, 4, 4, 8, 8]


def test_a_block_read_long_ago_starts_no_run():
    assert not any(windows(ReadAhead(), [0, *range(100, 400, 2), 1]))


def test_only_the_files_read_most_recently_are_remembered():
    ahead = ReadAhead()
    windows(ahead, [0], b"busy")
    windows(ahead, [0], b"idle")
    for block in range(1, 2000):
        windows(ahead, [0], b"%d" % block)
        assert windows(ahead, [block], b"busy") != [0]
    assert windows(ahead, [1], b"idle") == [0]


def test_scarce_room_is_shared_by_the_files_being_streamed_now(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(read_ahead, "time", clock)
    ahead, room = ReadAhead(), 6 * BLOCK_SIZE
    assert windows(ahead, range(4), b"a", room) == [0, 4, 6, 6]
    assert windows(ahead, range(4), b"b", room) == [0, 3, 3, 3]
    clock.monotonic = lambda: 60
    assert windows(ahead, [4], b"b", room) == [6]
    assert windows(ahead, [5], b"b", BLOCK_SIZE - 1) == [0]
