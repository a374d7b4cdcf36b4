from hypothesis import given
from hypothesis import strategies as st

from stoker.cache_worker.filling.ranges import Ranges
from stoker.protocol.cache_files import BLOCK_SIZE

SIZE, PAGE = 4 * BLOCK_SIZE, 4096


def test_a_range_that_is_read_again_brings_its_block():
    ranges = Ranges()
    assert [ranges.is_alone(b"a", SIZE, 1, at, PAGE) for at in (0, PAGE, 0)] == [True, True, False]
    assert ranges.is_alone(b"b", SIZE, 1, 0, PAGE)


def test_a_reader_in_sequence_gets_whole_blocks_from_a_third_of_the_first():
    ranges, step = Ranges(), BLOCK_SIZE // 8
    assert [ranges.is_alone(b"a", SIZE, 0, at * step, step) for at in range(3)] == [True, True, False]
    assert [ranges.is_alone(b"a", SIZE, block, 0, step) for block in (1, 2, 3)] == [False] * 3


@given(st.lists(st.tuples(st.integers(0, 1023), st.integers(1, 256)), unique_by=lambda read: read[0], min_size=1))
def test_scattered_reads_fetch_at_most_four_times_what_they_ask_for(reads):
    ranges, asked, fetched = Ranges(), 0, 0
    for page, pages in reads:
        length = min(pages, 1024 - page) * PAGE
        is_alone = ranges.is_alone(b"a", SIZE, 2, page * PAGE, length)
        asked, fetched = asked + length, fetched + (length if is_alone else BLOCK_SIZE)
        assert fetched <= 4 * asked
        if not is_alone:
            break
