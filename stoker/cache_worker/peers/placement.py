"""Weighted rendezvous hashing: every worker ranks the members for a block alike, with nothing to agree on.

A member that joins takes its share evenly from all the others, and the next in rank is who had the block before.
"""

import functools
import math
from collections.abc import Iterable
from hashlib import blake2b
from struct import Struct

from stoker.protocol.config import Member

_REMEMBERED = 1024
"""A miss asks several times, and ranking a thousand members takes most of a millisecond."""
_MASK = 2**64 - 1
GOLDEN = 0x9E3779B97F4A7C15


class Placement:
    def __init__(self, members: Iterable[Member]) -> None:
        self.owners = sorted((member for member in members if member.weight), key=lambda member: member.name)
        self.weight = sum(member.weight for member in self.owners)
        # All members' values are mixed at once, as the lanes of one long integer: each 64 bits, and 64 for a product.
        self._lanes = Struct("<" + "Q8x" * len(self.owners))
        self._ones = self._packed(1 for _ in self.owners)
        self._seeds = self._packed(hashed(member.name.encode()) for member in self.owners)
        self._mask, self._weights = self._ones * _MASK, [member.weight for member in self.owners]
        self._remembered = functools.lru_cache(_REMEMBERED)(self._rank)

    def ranked(self, key: bytes, block: int = 0) -> list[Member]:
        return self._remembered(key, block)

    def _rank(self, key: bytes, block: int) -> list[Member]:
        if len(self.owners) < 2:
            return self.owners
        values = (hashed(key) + block * GOLDEN & _MASK) * self._ones ^ self._seeds
        for _ in range(2):
            values = values * GOLDEN & self._mask
            values ^= values >> 32 & self._mask
        mixed = self._lanes.unpack(values.to_bytes(self._lanes.size, "little"))
        # Exponential draws with the weights as rates: the least is each member's with a chance in proportion.
        draws = [-math.log((value + 1) * 2.0**-64) / weight for value, weight in zip(mixed, self._weights, strict=True)]
        return [self.owners[index] for index in sorted(range(len(draws)), key=draws.__getitem__)]

    def _packed(self, values: Iterable[int]) -> int:
        return int.from_bytes(self._lanes.pack(*values), "little")


def hashed(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())
