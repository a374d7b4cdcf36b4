"""What the server of a writable mount asks of the worker, which holds all of that mount's state.

The calls follow the kernel's own. Any of them may be repeated after a server or a worker was killed. Those that
would then fail, because they worked the first time, carry the number of the kernel's `request`.
"""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.api.quantities import KIB, MIB
from stoker.protocol.channel import Message

ROOT = 1
MAX_INLINE = 128 * KIB
"""Bytes of a file in one message."""
MAX_WRITE = MIB

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Mode = Annotated[int, Meta(ge=0, le=0o177777)]


class Refused(Message, frozen=True):
    errno: int


class Attributes(Message, frozen=True):
    node: int
    mode: int
    size: int
    mtime_ns: int
    links: int


class Find(Message, frozen=True):
    """Asks the store, unless this mount is writing the file. Like `Make`, it counts as a look-up of the node."""

    parent: Number
    name: Name


class Stat(Message, frozen=True):
    node: Number


class Forget(Message, frozen=True):
    lookups: Annotated[list[tuple[Number, Number]], Meta(max_length=4096)]


class Make(Message, frozen=True):
    """A file, a directory or a link, by `mode`. With `handle`, a file is open for writing and not in the store yet."""

    parent: Number
    name: Name
    mode: Mode
    request: Number
    handle: Number = 0
    target: Annotated[bytes, Meta(max_length=4095)] = b""


class Remove(Message, frozen=True):
    parent: Number
    name: Name
    is_directory: bool


class Rename(Message, frozen=True):
    parent: Number
    name: Name
    new_parent: Number
    new_name: Name
    request: Number
    again: bool = False


class Change(Message, frozen=True):
    node: Number
    size: Number | None = None
    mode: Mode | None = None
    mtime_ns: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    is_open: bool = False
    """Whether it came through a descriptor, whose close will store it."""


class Open(Message, frozen=True):
    """Answered by `Stored` if the store has the file as it is."""

    node: Number
    handle: Number
    writes: bool
    truncates: bool


class Read(Message, frozen=True):
    """Answered by `Bytes`, or by `Stored`."""

    node: Number
    offset: Number
    length: Annotated[int, Meta(ge=0, le=MAX_INLINE)]


class ReadLink(Message, frozen=True):
    node: Number


class AskPath(Message, frozen=True):
    node: Number


class Bytes(Message, frozen=True):
    data: bytes


class Stored(Message, frozen=True):
    """Read it as a read-only mount would, until it is written to."""

    path: str
    id: bytes
    size: int


class Write(Message, frozen=True):
    """The bytes are `data`, or else the first `length` of a memory file that comes with it."""

    node: Number
    offset: Number
    length: Annotated[int, Meta(ge=0, le=MAX_WRITE)] = 0
    data: bytes = b""


class Flush(Message, frozen=True):
    node: Number
    is_sync: bool


class Release(Message, frozen=True):
    node: Number
    handle: Number


class ReadDirectory(Message, frozen=True):
    """At position 0 it asks the store. Later pages of the same handle are of that listing."""

    node: Number
    handle: Number
    position: Number


class Child(Struct, frozen=True, array_like=True):
    name: str
    kind: int
    """The type's bits of a mode; 0 if it takes a look-up to tell a file from a link."""


class Children(Message, frozen=True):
    children: list[Child]


class AskSpace(Message, frozen=True):
    pass


class Space(Message, frozen=True):
    size: int
    free: int


Operation = (
    Find
    | Stat
    | Forget
    | Make
    | Remove
    | Rename
    | Change
    | Open
    | Read
    | ReadLink
    | Write
    | Flush
    | Release
    | ReadDirectory
    | AskSpace
    | AskPath
)
Outcome = Refused | Attributes | Bytes | Stored | Children | Space
