"""The names inside a Dataset's cache directory, which the worker writes and servers read.

Every file here is immutable once it has one of these names, and leaves only by being unlinked.
"""

from stoker.api.quantities import MIB

BLOCK_SIZE = 4 * MIB
OBJECTS = "objects"
SNAPSHOTS = "snapshots"


def block_count(size: int) -> int:
    return -(-size // BLOCK_SIZE)


def block_length(size: int, block: int) -> int:
    return min(BLOCK_SIZE, size - block * BLOCK_SIZE)


def object_name(object_id: bytes) -> str:
    """A whole object."""
    digits = object_id.hex()
    return f"{OBJECTS}/{digits[0]}/{digits}"


def block_name(object_id: bytes, block: int) -> str:
    """One block of an object for which the node has no room as a whole."""
    return f"{object_name(object_id)}.{block}"


def snapshot_name(snapshot: str) -> str:
    """A sealed catalog."""
    return f"{SNAPSHOTS}/{snapshot}.db"
