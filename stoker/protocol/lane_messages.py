"""What a worker's first process says to its others. They are started together, so this has no version."""

from stoker.api.objects import StoredObject
from stoker.protocol.channel import Message
from stoker.protocol.config import Member
from stoker.protocol.peer_messages import Absent, Extent, Get, Reply, Request


class Identify(Message, frozen=True):
    """The first may come with the socket on which peers connect."""

    name: str
    secret: str


class UseSources(Message, frozen=True):
    """Comes with a file that holds the Dataset's `SourceConfig`s; without one, the Dataset is gone."""

    uid: str


class ReadSource(Message, frozen=True):
    uid: str
    stored: StoredObject
    offset: int
    length: int
    ticket: int


class ReadPeer(Message, frozen=True):
    member: Member
    request: Get
    ticket: int


class Begin(Message, frozen=True):
    """Reads whole objects, each under its ticket. Answered by `Arrived` once most have."""

    uid: str
    reads: list[tuple[int, StoredObject]]


class Arrived(Message, frozen=True):
    tickets: list[int]


class Finish(Message, frozen=True):
    """Waits for one read of a `Begin`, and fails if that does."""

    ticket: int


class WriteFiles(Message, frozen=True):
    """Tickets that have arrived, each with the path of a new file that gets its bytes and its stamp."""

    files: list[tuple[int, str]]


class Write(Message, frozen=True):
    """Comes with the file into which a ticket's bytes go."""

    ticket: int
    offset: int


class Written(Message, frozen=True):
    errno: int
    crc32c: int = 0


class Discard(Message, frozen=True):
    tickets: list[int]


ToLane = Identify | UseSources | ReadSource | ReadPeer | Begin | Finish | WriteFiles | Write | Discard | Reply | Extent
FromLane = Request | Arrived | Written | Absent
