from collections import Counter

import pytest

from stoker.cache_worker.peers.placement import Placement
from stoker.protocol.config import Member

BLOCKS = [(bytes([key]), block) for key in range(100) for block in range(120)]


def placement(**weights):
    return Placement(Member(name=name, weight=weight) for name, weight in weights.items())


def ranks(of):
    return [[member.name for member in of.ranked(*block)] for block in BLOCKS]


def test_shares_follow_the_weights():
    shares = Counter(rank[0] for rank in ranks(placement(a=1, b=1, c=4, client=0)))
    assert shares == pytest.approx({"a": 2000, "b": 2000, "c": 8000}, rel=0.06)


def test_the_order_in_which_members_are_listed_does_not_matter():
    assert ranks(placement(a=1, b=2, c=1)) == ranks(placement(c=1, a=1, b=2))


def test_a_new_member_takes_only_its_share_and_the_next_in_rank_had_it():
    before, after = ranks(placement(a=1, b=1, c=1)), ranks(placement(a=1, b=1, c=1, d=1))
    assert [[name for name in rank if name != "d"] for rank in after] == before
    assert sum(rank[0] == "d" for rank in after) == pytest.approx(len(BLOCKS) / 4, rel=0.06)


def test_the_ranking_is_the_same_in_every_release():
    assert ["".join(rank) for rank in ranks(placement(a=1, b=1, c=2))[:6]] == ["cba", "cab", "bca", "abc", "cba", "cab"]
