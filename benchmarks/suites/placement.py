"""Placement over a thousand workers, simulated."""

import time
from collections.abc import Iterator
from hashlib import blake2b

import numpy
from numpy.typing import NDArray

from benchmarks.failure import RunFailed
from benchmarks.options import Options
from benchmarks.report import Figure, Result, Row, Target
from stoker.cache_worker.peers.placement import GOLDEN, Placement, hashed
from stoker.protocol.config import Member

_CHECKED = 2000
_BATCH = 64


def run(options: Options) -> Result:
    *members, joining = (Member(name=f"gpu-node-{number}") for number in range(options.members + 1))
    keys = [blake2b(b"%d" % number, digest_size=16).digest() for number in range(options.blocks)]
    before, after = (numpy.concatenate(part) for part in zip(*_owners(keys, [*members, joining]), strict=True))
    placement, started = Placement(members), time.perf_counter()
    found = [placement.ranked(key)[0] for key in keys[:_CHECKED]]
    cost = (time.perf_counter() - started) / len(found)
    if found != [members[index] for index in before[:_CHECKED]]:
        raise RunFailed("the simulation disagrees with the workers' own code")
    modulo = numpy.array([hashed(key) for key in keys], dtype=numpy.uint64)

    def unevenness(owners: NDArray[numpy.intp]) -> Figure:
        load = numpy.bincount(owners, minlength=len(members)) * len(members) / len(keys)
        return Figure(100 * float(abs(load - 1).max()), "%")

    def moved(old: NDArray[numpy.intp], new: NDArray[numpy.intp]) -> Figure:
        return Figure(float((old != new).mean()) * (len(members) + 1), "x")

    old, new = ((modulo % count).astype(numpy.intp) for count in (len(members), len(members) + 1))
    rows = [
        Row("furthest from an even load", unevenness(before), unevenness(old), Target("at most", Figure(10, "%"))),
        Row(
            "moved by a join, of its share", moved(before, after), moved(old, new), Target("at most", Figure(1.1, "x"))
        ),
        Row("one lookup", Figure(cost * 1e6, "µs")),
    ]
    method = (
        f"{len(keys):,} blocks over {len(members):,} equal workers. The ranking is computed with NumPy; the first "
        f"{len(found):,} are checked against the workers' own code, which is what is timed."
    )
    return Result(name="placement", method=method, peer="Hash modulo the count", rows=rows, notes=[])


def _owners(keys: list[bytes], members: list[Member]) -> Iterator[tuple[NDArray[numpy.intp], NDArray[numpy.intp]]]:
    """Without and with the last member. With equal weights, the first in rank has the greatest mixed value."""
    seeds = numpy.array([hashed(member.name.encode()) for member in members], dtype=numpy.uint64)
    for start in range(0, len(keys), _BATCH):
        values = numpy.array([hashed(key) for key in keys[start : start + _BATCH]], dtype=numpy.uint64)[:, None] ^ seeds
        for _ in range(2):
            values *= numpy.uint64(GOLDEN)
            values ^= values >> numpy.uint64(32)
        yield values[:, :-1].argmax(axis=1), values.argmax(axis=1)
