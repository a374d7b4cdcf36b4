import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.cache_worker.snapshots.key_ranges import KeyRange

SEEDED = settings(derandomize=True, deadline=None, max_examples=200)
KEYS = st.text(" /09az~é", min_size=1, max_size=4)


def test_a_range_excludes_its_start_and_includes_its_end():
    assert [key for key in ["a", "b", "b0", "d", "d0"] if key in KeyRange("b", "d")] == ["b0", "d"]
    assert "\U0010ffff" in KeyRange()


@pytest.mark.parametrize(
    ("start", "touched"), [("", True), ("a/", False), ("b/", True), ("b/4", False), ("d/", True), ("d/6", False)]
)
def test_a_range_touches_only_prefixes_that_may_have_keys_in_it(start, touched):
    assert KeyRange("b/5", "d/5").touches(start) is touched


@SEEDED
@given(KEYS, st.none() | KEYS, KEYS)
def test_a_range_touches_every_prefix_of_its_keys(after, through, key):
    span = KeyRange(after, through)
    assert key not in span or all(span.touches(key[:length]) for length in range(len(key) + 1))


def test_a_split_keeps_the_rest_of_the_family_that_was_seen():
    span = KeyRange("img_01999")
    far = span.split("img_00000")
    assert (span.through, far.after, far.through) == ("img_1", "img_1", None)


def test_a_range_inside_one_family_is_halved():
    assert KeyRange("img_1", "img_9").split("img_0").after == "img_5"


@SEEDED
@given(st.lists(KEYS, min_size=3, max_size=3, unique=True).map(sorted), st.booleans())
def test_a_split_leaves_two_adjacent_ranges_or_changes_nothing(keys, bounded):
    first_seen, after, through = keys[0], keys[1], keys[2] if bounded else None
    near = KeyRange(after, through)
    if far := near.split(first_seen):
        assert (near.after, near.through, far.through) == (after, far.after, through)
        assert after < far.after
        assert through is None or far.after < through
        assert "!" <= far.after[-1] <= "~"
    else:
        assert (near.after, near.through) == (after, through)
