"""Weighted rendezvous hashing: every worker ranks the members for a block alike, with nothing to agree on.

A member that joins takes its share evenly from all the others, and the next in rank is who had the block before.
"""

import functools
import math
from collections.abc import Iterable
from hashlib import blake2b

from stoker.protocol.config import Member

_REMEMBERED = 1024
"""A miss asks several times, and ranking a thousand members takes a millisecond."""
_MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


class Placement:
    def __init__(self, members: Iterable[Member]) -> None:
        self.owners = sorted((member for member in members if member.weight), key=lambda member: member.name)
        self.weight = sum(member.weight for member in self.owners)
        self._seeds = [(hashed(member.name.encode()), member.weight) for member in self.owners]
        self._remembered = functools.lru_cache(_REMEMBERED)(self._rank)

    def ranked(self, key: bytes, block: int = 0) -> list[Member]:
        return self._remembered(key, block)

    def _rank(self, key: bytes, block: int) -> list[Member]:
        if len(self.owners) < 2:
            return self.owners
        point = hashed(key) + block * GOLDEN
        # Exponential draws with the weights as rates: the least is each member's with a chance in proportion.
        draws = [-math.log((_mix(point ^ seed) + 1) / 2**64) / weight for seed, weight in self._seeds]
        return [self.owners[index] for index in sorted(range(len(draws)), key=draws.__getitem__)]


def hashed(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def _mix(value: int) -> int:
    for _ in range(2):
        value = (value & _MASK) * GOLDEN & _MASK
        value ^= value >> 32
    return value
