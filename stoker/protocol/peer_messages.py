"""What workers say to each other. Every request is safe to repeat, and names its Dataset by uid."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.api.objects import File
from stoker.protocol.channel import Message
from stoker.protocol.worker_messages import Found, Index, ListDir, Listing, Lookup

PROTOCOL = 1


class Challenge(Message, frozen=True):
    """The first frame of a connection, from the worker that accepted it."""

    nonce: bytes
    protocol: int = PROTOCOL


class Proof(Message, frozen=True):
    """From the caller, with a nonce of its own; then from the other, once that has checked it."""

    mac: bytes
    nonce: bytes = b""


class Ping(Message, frozen=True):
    pass


class Get(Message, frozen=True):
    """Answered by `Data`; or by `Absent`, if the block is not cached and `fill` is off."""

    uid: str
    file: File
    block: Index
    urgency: Annotated[int, Meta(ge=0, le=2)]
    fill: bool


class Data(Message, frozen=True):
    """The bytes are the frame's body."""

    crc32c: int


class Extent(Message, frozen=True):
    """Inside a worker, with a descriptor: the bytes to send as `Data`."""

    offset: int
    length: int


class Absent(Message, frozen=True):
    born: float
    """When this worker's cache was made. A worker cannot have owned a block before an older one that outranks it."""


class Keep(Message, frozen=True):
    """Hold a block as its owner. If it is missing, take it from `holder`, or with `fill` from wherever it is."""

    uid: str
    file: File
    block: Index
    holder: str = ""
    fill: bool = False


class Kept(Message, frozen=True):
    kept: bool


class SnapshotInfo(Struct, frozen=True, kw_only=True):
    id: Annotated[str, Meta(pattern=r"^[0-9a-f-]{1,64}$")]
    source: str
    generation: str
    started_ns: int
    sealed: bool
    files: int
    total_bytes: int
    file_size: int
    holder: str
    checksum: int | None = None
    """Of the holder's sealed file."""


class JobPin(Struct, frozen=True, array_like=True):
    snapshot: str
    made: float
    used: float


class Usage(Struct, kw_only=True):
    """What a Dataset's workers know together of its use, in wall-clock seconds. Two values merge in any order."""

    format: int = 1
    last_used: float = 0
    checked_ns: int = 0
    """When the last complete listing began, even one that found nothing new."""
    snapshots: dict[str, float] = {}
    jobs: dict[str, JobPin] = {}


class Exchange(Message, frozen=True, kw_only=True):
    """Trade news of a Dataset. With `lead`, the other is also to see that it has a snapshot, and to choose one."""

    uid: str
    sender: str
    source: str
    generation: str | None
    snapshots: list[SnapshotInfo]
    usage: Usage
    lead: bool = False
    job: str = ""
    listed_after_ns: int = 0


class Exchanged(Message, frozen=True, kw_only=True):
    snapshots: list[SnapshotInfo]
    usage: Usage
    able: bool
    """Whether it can reach the source."""
    room: int
    """What all owners together could keep of this Dataset, judging by this one."""
    chosen: str = ""


class FindFile(Message, frozen=True):
    path: str


class FoundFile(Message, frozen=True):
    file: File | None


class Describe(Message, frozen=True):
    pass


class Described(Message, frozen=True):
    info: SnapshotInfo
    problem: str


class ReadCatalog(Message, frozen=True):
    """Answered by `Data`: a block of the sealed file."""

    block: Index


class AskSnapshot(Message, frozen=True):
    """For a worker that has the snapshot's file."""

    uid: str
    snapshot: str
    question: Lookup | ListDir | FindFile | Describe | ReadCatalog


class Free(Message, frozen=True):
    uid: str
    path: str


class Evictions(Message, frozen=True):
    bytes: int


OfDataset = Get | Keep | Exchange | AskSnapshot | Free
Request = Ping | OfDataset
Reply = Absent | Kept | Exchanged | Found | Listing | FoundFile | Described | Evictions
