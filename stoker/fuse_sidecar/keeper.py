"""The keeper: the privileged holder of one mount.

It holds the `/dev/fuse` descriptor and the mount's state file, so that a server can die and the next one carry on.
The server is untrusted. All it can have done here is to be connected to its own Dataset, and to have files that it
can already read registered on its own mount.
"""

import asyncio
import contextlib
import fcntl
import functools
import os
import select
import socket
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from stoker.api.errors import StokerError
from stoker.fuse_sidecar import kernel, mounting
from stoker.protocol import keeper_messages as messages
from stoker.protocol.channel import Channel, Done, Message, Parcel, refuse
from stoker.protocol.control_dir import keeper_socket
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.keeper_messages import Connection
from stoker.protocol.sockets import Listener
from stoker.protocol.worker_client import attach_to
from stoker.protocol.worker_messages import Attach

MAX_CLIENTS = 8
_FUSE_DEVICE = os.makedev(10, 229)


class HeldMount(NamedTuple):
    device: Descriptor
    state: Descriptor
    connection: Connection


class Keeper:
    def __init__(self, control_dir: Path, worker_socket: Path, attach: Attach) -> None:
        self.attach = attach
        self.held: HeldMount | None = None
        self.ready = asyncio.Event()
        """Set while a server answers the kernel."""
        self._control_dir = control_dir
        self._worker_socket = worker_socket
        self._holding = asyncio.Event()
        self._listener: Listener | None = None
        self._clients: dict[socket.socket, Channel] = {}
        self._server: socket.socket | None = None
        self._registered = 0

    async def mount(
        self,
        target: Path,
        allow_other: bool,
        passthrough: bool = True,
        answer_init: bool = True,
        anyone_writes: bool = False,
    ) -> None:
        """It is writable if `attach` names a mount. An engine that insists on seeing INIT needs `answer_init` off,
        and can then never be replaced."""
        writable = bool(self.attach.mount)
        anyone_writes &= writable
        device = mounting.mount_fuse(target, allow_other, writable, check_modes=not anyone_writes)
        try:
            connection = kernel.answer_init(device.fd, passthrough, writable) if answer_init else Connection()
            connection = replace(connection, writable=writable, anyone_writes=anyone_writes)
        except BaseException:
            mounting.unmount(target)
            raise
        mounting.widen_read_ahead(target)
        self._hold(HeldMount(device, Descriptor(os.memfd_create("stoker-mount-state")), connection))

    @property
    def is_alive(self) -> bool:
        """Whether it holds a mount that the kernel still has, if only for a file that is open on it."""
        if not self.held:
            return False
        poll = select.poll()
        poll.register(self.held.device.fd, select.POLLERR)
        return not poll.poll(0)

    def listen(self) -> None:
        self._listener = Listener(keeper_socket(self._control_dir), 0o666, self._accept)

    def close(self) -> None:
        """Let go of the mount without unmounting it."""
        if self._listener:
            self._listener.close()
        for channel in list(self._clients.values()):
            channel.close()
        self._listener = self.held = None
        self._holding.clear()

    def _hold(self, mount: HeldMount) -> None:
        self.held = mount
        self._holding.set()

    def _accept(self, client: socket.socket) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            client.close()
            return
        channel = self._clients[client] = Channel(client, messages.ToKeeper, functools.partial(self._handle, client))
        channel.closed.add_done_callback(lambda _: self._left(client))

    def _left(self, client: socket.socket) -> None:
        del self._clients[client]
        if client is self._server:
            self.ready.clear()

    async def _handle(self, client: socket.socket, parcel: Parcel) -> Parcel | Message | None:
        match parcel.message:
            case messages.Register():
                return self._register(parcel.descriptors)
            case messages.Release(backing_ids):
                self._release(backing_ids)
            case messages.Join() as join:
                return await self._join(join, parcel.descriptors)
            case messages.ConnectWorker():
                return Parcel(Done(), [(await attach_to(self._worker_socket, self.attach))[1]])
            case messages.Compare(closer, writers):
                return messages.Compared(_is_bystander(closer, writers))
            case messages.Ready():
                self._server = client
                self.ready.set()
            case messages.AwaitReady():
                await self.ready.wait()
            case _:
                await refuse(parcel)
        return None

    async def _join(self, join: messages.Join, descriptors: Sequence[Descriptor]) -> Parcel:
        if join.protocol != messages.PROTOCOL:
            raise StokerError(f"the server speaks protocol {join.protocol}, and its keeper {messages.PROTOCOL}")
        if join.connection and not self.held:
            if len(descriptors) != 2 or os.fstat(descriptors[0].fd).st_rdev != _FUSE_DEVICE:
                raise StokerError("what the server handed back is not a FUSE mount")
            self._hold(HeldMount(descriptors[0], descriptors[1], join.connection))
        await self._holding.wait()
        assert self.held
        return Parcel(messages.Joined(self.held.connection, os.getpid()), [self.held.device, self.held.state])

    def _register(self, descriptors: Sequence[Descriptor]) -> messages.Registered:
        if not self.held or len(descriptors) != 1:
            raise StokerError("a registration needs a mount and one descriptor")
        if self.attach.mount:
            raise StokerError("a writable mount has no passthrough")
        if self._registered >= messages.MAX_BACKING_IDS:
            raise StokerError(f"this mount has registered its {messages.MAX_BACKING_IDS} files")
        # The kernel reopens the file with our privileges whatever the descriptor allowed, so we check that instead.
        fd = descriptors[0].fd
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        readable = not flags & os.O_PATH and flags & os.O_ACCMODE in (os.O_RDONLY, os.O_RDWR)
        if not readable or not stat.S_ISREG(os.fstat(fd).st_mode):
            raise StokerError("only a regular file that is open for reading can be registered")
        try:
            backing_id = kernel.register(self.held.device.fd, fd)
        except OSError as error:
            raise StokerError(f"the kernel refused the registration: {error.strerror}") from None
        self._registered += 1
        return messages.Registered(backing_id)

    def _release(self, backing_ids: list[int]) -> None:
        if not self.held:
            return
        for backing_id in backing_ids:
            with contextlib.suppress(OSError):
                kernel.unregister(self.held.device.fd, backing_id)
                self._registered = max(0, self._registered - 1)


def _is_bystander(closer: int, writers: list[int]) -> bool:
    if any(os.path.exists(f"/proc/{closer}/task/{writer}") for writer in writers):
        return False
    return os.path.exists(f"/proc/{closer}") and any(os.path.exists(f"/proc/{writer}") for writer in writers)
