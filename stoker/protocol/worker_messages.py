"""What is said on a worker's socket.

Only keepers can reach that socket. A keeper connects, sends `Attach`, and hands the connection to its server, which
can therefore ask about one snapshot of one Dataset and nothing else. Paths are relative and the root is empty.
"""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.api.objects import Entry
from stoker.protocol.channel import Message
from stoker.protocol.status import Cause, DatasetStatus
from stoker.protocol.write_messages import Operation, Outcome

PROTOCOL = 1
LISTING_PAGE = 256
MAX_IDS = 4096
MAX_WAITS = 512
LIVE = "live"
"""In place of a snapshot's id: whatever the source holds."""

TreePath = Annotated[str, Meta(max_length=4096)]
ObjectId = Annotated[bytes, Meta(min_length=16, max_length=16)]
Index = Annotated[int, Meta(ge=0, le=2**62)]


class Attach(Message, frozen=True, kw_only=True):
    dataset: str
    snapshot: str = ""
    """Empty for what the Dataset gives new mounts."""
    job: str = ""
    """Mounts with the same job, on any node, get the snapshot that the first one got."""
    reader: str = ""
    mount: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,64}$")] = ""
    """A mount that wants to write gives an id, and the same one for as long as it lasts."""
    resumes: bool = False
    """Whether the mount exists already. If its snapshot is then nowhere to be found, it gets the newest."""
    protocol: int = PROTOCOL


class Attached(Message, frozen=True):
    snapshot: str
    cache_dirs: list[str]
    rank: int = 0
    writable: bool = False
    """Whether this mount may write."""
    is_written: bool = False
    """Whether some mount may."""


class Drain(Message, frozen=True):
    """From a keeper, in place of `Attach`: wait until the store has the files that a mount has closed."""

    dataset: str
    mount: str | None
    """None for all mounts, earlier ones too."""
    seconds: float
    ended: bool
    """Whether the mount is gone, so that what it never closed can be dropped."""


class Drained(Message, frozen=True):
    left: str
    """For people; empty if nothing is."""


class Hold(Message, frozen=True):
    """In place of a server's calls: while this connection lasts, the reader uses the Dataset through a server that
    others share. It keeps the job's snapshot, and is named in the status."""


class Hello(Message, frozen=True):
    """The server's first call. From here on the worker may send it `Sealed`, `Evicted` and `Follow`."""

    protocol: int = PROTOCOL


class Serving(Message, frozen=True):
    snapshot: str
    valid_seconds: float | None = None
    """How long the kernel may keep a name; None for ever."""
    fetches_ranges: bool = False
    """Whether a `Fetch` should say which bytes are wanted."""


class Sealed(Message, frozen=True):
    """The snapshot's file can now be opened."""

    snapshot: str


class Lookup(Message, frozen=True):
    path: TreePath


class Found(Message, frozen=True):
    entry: Entry | None


class ListDir(Message, frozen=True):
    """`LISTING_PAGE` entries in name order: those after the name `after`, less the first `skip`."""

    path: TreePath
    after: TreePath
    skip: Index


class Listing(Message, frozen=True):
    entries: list[Entry]


class Fetch(Message, frozen=True):
    """Answered by `Located`, or by `InMemory` when the cache cannot hold the block or `in_memory` asks for it."""

    path: TreePath
    id: ObjectId
    block: Index
    in_memory: bool = False
    span: tuple[Index, Index] | None = None
    """Where in the block the wanted bytes start, and how many. The answer may then be `Alone`."""


class Located(Message, frozen=True):
    cache_dir: int
    name: str
    offset: int


class InMemory(Message, frozen=True):
    """Comes with a descriptor that holds the block."""


class Alone(Message, frozen=True):
    """Comes with a descriptor that holds only the span."""


class Reading(Message, frozen=True):
    """The server found this block by itself; the worker may want to read ahead."""

    path: TreePath
    id: ObjectId
    block: Index


class Tally(Struct, frozen=True):
    """What a server has counted since its last one."""

    hits: Index
    misses: Index
    passthrough_opens: Index
    errors: Index
    passthrough_bytes: Index
    read_bytes: Annotated[list[Index], Meta(max_length=64)]
    """By cache directory."""
    waits: Annotated[list[tuple[str, Cause, Annotated[float, Meta(ge=0, le=1e9)]]], Meta(max_length=MAX_WAITS)]
    """The reader is empty unless the mount is shared."""
    passthrough: bool | None


class Opened(Message, frozen=True):
    """Hits, which the worker does not otherwise see; and while it follows the readers, last closes too."""

    ids: Annotated[list[ObjectId], Meta(max_length=MAX_IDS)]
    closed: Annotated[list[ObjectId], Meta(max_length=MAX_IDS)] = []  # noqa: RUF012 - msgspec copies an empty default
    tally: Tally | None = None
    """Not a message of its own, which an older worker would hang up on."""


class Follow(Message, frozen=True):
    """Whether a window is waiting to hear how far the readers are."""

    wanted: bool


class Evicted(Message, frozen=True):
    """Files of these objects were unlinked. The server answers once it has let go of them."""

    ids: list[ObjectId]
    everything: bool = False


class AskStatus(Message, frozen=True):
    pass


class Status(Message, frozen=True):
    dataset: DatasetStatus
    cache_size: int
    cache_used: int
    pid: int


class Attribute(Message, frozen=True):
    """A reader has asked for one of the `attributes`."""

    path: TreePath
    name: Annotated[bytes, Meta(max_length=255)]


class Value(Message, frozen=True):
    json: bytes | None
    """None if there is no such attribute."""


ToWorker = (
    Attach | Hold | Drain | Hello | Lookup | ListDir | Fetch | Reading | Opened | AskStatus | Attribute | Operation
)
FromWorker = (
    Attached
    | Drained
    | Serving
    | Sealed
    | Found
    | Listing
    | Located
    | InMemory
    | Alone
    | Evicted
    | Follow
    | Status
    | Value
    | Outcome
)
