import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.api.errors import BadInput
from stoker.api.quantities import GIB, KIB, MIB, format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (0, 0),
        ("512B", 512),
        ("10Gi", 10 * GIB),
        (" 10 gib ", 10 * GIB),
        ("10G", 10**10),
        ("500mb", 500 * 10**6),
        ("1.5Ti", 1536 * GIB),
        ("4.35k", 4350),
        ("0.1Ki", 102),
        (2**53 + 1, 2**53 + 1),
    ],
)
def test_a_size_is_read_exactly_and_rounded_down(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "Gi", -1, "1e3", "1.", "1,5G", "10i", "10Xi", "1Gi 2Mi", "\u0663", True])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(BadInput, match="write it like 10Gi"):
        parse_size(text)


def test_a_bare_m_is_refused_as_kubernetes_reads_it_as_a_thousandth():
    with pytest.raises(BadInput, match="write 500Mi or 500M"):
        parse_size("500m")


@pytest.mark.parametrize(
    ("size", "text"), [(0, "0B"), (1023, "1023B"), (KIB, "1Ki"), (1536 * MIB, "1.5Gi"), (2**60, "1024Pi")]
)
def test_a_size_is_shown_in_the_largest_unit_that_fits(size, text):
    assert format_size(size) == text


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**62))
def test_what_is_shown_reads_back_to_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.051)
