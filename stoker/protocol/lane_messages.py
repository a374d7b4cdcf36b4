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


class Write(Message, frozen=True):
    """Comes with the file into which a ticket's bytes go."""

    ticket: int
    offset: int


class Written(Message, frozen=True):
    errno: int
    crc32c: int = 0


class Discard(Message, frozen=True):
    tickets: list[int]


ToLane = Identify | UseSources | ReadSource | ReadPeer | Write | Discard | Reply | Extent
FromLane = Request | Written | Absent
