"""Whether a cold read gets only its own bytes from the store, or its whole block.

Bytes fetched alone are not cached, and each costs a round trip. So a block is fetched whole once a third of it has been
asked for, which bounds all that is fetched at four times what was needed; or when it is read in sequence, or again.
"""

from stoker.protocol.cache_files import BLOCK_SIZE, block_length

_BLOCKS = 4096
_MAX_READS = 400
"""Of one block. A third of it is fewer, in pages."""
_WHOLE: dict[int, int] = {-1: BLOCK_SIZE}


class Ranges:
    def __init__(self) -> None:
        self._asked: dict[tuple[bytes, int], dict[int, int]] = {}
        """By object and block: lengths by where they start in it."""

    def is_alone(self, object_id: bytes, size: int, block: int, within: int, length: int) -> bool:
        asked = self._asked.pop((object_id, block), {})
        follows = not within and self._asked.get((object_id, block - 1)) is _WHOLE
        is_dense = 3 * (sum(asked.values()) + length) >= block_length(size, block) or len(asked) == _MAX_READS
        is_whole = follows or is_dense or asked.get(within) == length
        self._asked[object_id, block] = _WHOLE if is_whole else asked | {within: length}
        if len(self._asked) > _BLOCKS:
            del self._asked[next(iter(self._asked))]
        return not is_whole
