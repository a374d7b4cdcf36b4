import pytest

from benchmarks.report import Figure, Row, Target


@pytest.mark.parametrize(
    ("bound", "verdicts"),
    [("at least", [False, True, True]), ("at most", [True, True, False]), ("exactly", [False, True, False])],
)
def test_a_target_is_judged_before_rounding(bound, verdicts):
    target = Target(bound, Figure(2, "s"))
    assert [Row("time", Figure(value, "s"), target=target).met for value in (1.999, 2, 2.001)] == verdicts


def test_a_rate_is_judged_by_its_ratio_to_the_peer():
    row = Row("reads", Figure(1000, "MiB/s"), Figure(2000, "MiB/s"), Target("at least", Figure(0.9, "x")))
    assert row.cells() == ["reads", "at least 0.90x", "1,000 MiB/s (0.50x)", "2,000 MiB/s", "**missed**"]
