"""How a large file is cut up for the store. Pure arithmetic."""

from collections.abc import Callable, Iterator

from stoker.api.quantities import MIB
from stoker.sources.writing import MAX_COPY, Part

FIRST_PART = 8 * MIB
"""Sizes must be fixed before the file's own is known, so they grow by this much after each thousand."""
_STEP, _STEPS = 1000, 10
MAX_FILE = sum(range(1, _STEPS + 1)) * _STEP * FIRST_PART


def part_at(offset: int) -> Part:
    """The whole part that holds this byte."""
    start = 0
    for step in range(_STEPS):
        length = (step + 1) * FIRST_PART
        if (index := (offset - start) // length) < _STEP:
            break
        start += _STEP * length
    return Part(step * _STEP + index + 1, start + index * length, length)


def parts_over(offset: int, length: int) -> Iterator[Part]:
    end = offset + length
    while offset < end:
        yield (part := part_at(offset))
        offset = part.offset + part.length


def plan(size: int, can_copy: Callable[[int, int], bool]) -> dict[Part, bool]:
    """The parts of a file, and whether the store is to copy each. Neighbours that it copies are one."""
    planned: dict[Part, bool] = {}
    for whole in parts_over(0, size):
        part = whole._replace(length=min(whole.length, size - whole.offset))
        copied, last = can_copy(part.offset, part.length), next(reversed(planned), None)
        if copied and last and planned[last] and last.length + part.length <= MAX_COPY:
            del planned[last]
            part = last._replace(length=last.length + part.length)
        planned[part] = copied
    return planned
