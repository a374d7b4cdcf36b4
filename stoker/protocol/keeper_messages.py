"""What a server and its keeper say to each other."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker.protocol.channel import Message

PROTOCOL = 1
MAX_BACKING_IDS = 1 << 20
"""Passthrough registrations per mount. Each pins about 300 bytes of kernel memory and a cache file's inode."""
MAX_RELEASE = 4096
MAX_WRITERS = 64


class Connection(Struct, frozen=True):
    """What INIT settled. It is said once, so it has to travel with the descriptor."""

    passthrough: bool = False
    resend: bool = False
    writable: bool = False
    anyone_writes: bool = False
    """Whether modes go unchecked, so that a pod of any user can write."""
    direct_writes: bool = False
    """Whether a write that bypasses the page cache also invalidates it."""


class Join(Message, frozen=True):
    """A server that already holds the mount sends `connection` and both descriptors, for a keeper that does not."""

    connection: Connection | None = None
    protocol: int = PROTOCOL


class Joined(Message, frozen=True):
    """Comes with the `/dev/fuse` descriptor and the mount's state file."""

    connection: Connection
    pid: int


class Ready(Message, frozen=True):
    """The server answers the kernel."""


class AwaitReady(Message, frozen=True):
    pass


class ConnectWorker(Message, frozen=True):
    """The answer comes with a connection to the worker."""


class Register(Message, frozen=True):
    """Comes with the descriptor of a complete cache file."""


class Registered(Message, frozen=True):
    backing_id: int


class Release(Message, frozen=True):
    backing_ids: Annotated[list[Annotated[int, Meta(gt=0, lt=2**31)]], Meta(max_length=MAX_RELEASE)]


class Compare(Message, frozen=True):
    """Threads, as the kernel names them in requests. Only the keeper is sure to see them."""

    closer: Annotated[int, Meta(gt=0, lt=2**31)]
    writers: Annotated[list[Annotated[int, Meta(gt=0, lt=2**31)]], Meta(max_length=MAX_WRITERS)]


class Compared(Message, frozen=True):
    is_bystander: bool
    """Whether the closer's process is none of the writers', while one of those still runs."""


ToKeeper = Join | Ready | AwaitReady | ConnectWorker | Register | Release | Compare
FromKeeper = Joined | Registered | Compared
