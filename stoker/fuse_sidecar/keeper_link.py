"""The server's connection to its keeper, which it renews for as long as it lives."""

import asyncio
import contextlib
import logging
from pathlib import Path

from stoker.api.errors import StokerError, Unavailable
from stoker.fuse_sidecar import kernel
from stoker.protocol import keeper_messages as messages
from stoker.protocol.channel import Channel, Message, Parcel, expect
from stoker.protocol.control_dir import keeper_socket
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.sockets import connect

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.1


class KeeperLink:
    device: Descriptor
    state: Descriptor
    connection: messages.Connection
    pid: int

    def __init__(self, control_dir: Path) -> None:
        self._socket = keeper_socket(control_dir)
        self._privileged = False
        self._unreleased: list[int] = []

    async def join(self) -> None:
        """Wait for the keeper to hand over the mount."""
        self.device, self.state = await self._join(messages.Join())
        self._privileged = self.connection.passthrough and kernel.may_register(self.device.fd)

    async def stay_joined(self) -> None:
        """Say that the mount is served, and hand it back to each new keeper."""
        while True:
            self._channel.notify(messages.Ready())
            self.release()
            await asyncio.shield(self._channel.closed)
            await asyncio.sleep(RETRY_SECONDS)
            await self._join(messages.Join(self.connection), self.device, self.state)

    async def connect_worker(self) -> Descriptor:
        return (await self._channel.call(messages.ConnectWorker())).descriptors[0]

    async def is_bystander(self, closer: int, writers: list[int]) -> bool:
        """When in doubt it is not, as a close must not return with its file unpublished."""
        with contextlib.suppress(StokerError):
            return expect(await self._channel.call(messages.Compare(closer, writers)), messages.Compared).is_bystander
        return False

    async def register(self, file: Descriptor) -> int:
        """A backing id for a complete cache file, or 0 if its reads have to go through the server."""
        if not self.connection.passthrough:
            return 0
        try:
            if self._privileged:  # saves a round trip that costs more than the rest of an open
                return kernel.register(self.device.fd, file.fd)
            return expect(await self._channel.call(messages.Register(), file), messages.Registered).backing_id
        except (OSError, StokerError) as error:
            log.debug("no passthrough for one file: %s", error)
            return 0

    def release(self, *backing_ids: int) -> None:
        if self._privileged:
            for backing_id in backing_ids:
                with contextlib.suppress(FileNotFoundError):
                    kernel.unregister(self.device.fd, backing_id)
            return
        self._unreleased += backing_ids
        while self._unreleased and not self._channel.closed.done():
            self._channel.notify(messages.Release(self._unreleased[-messages.MAX_RELEASE :]))
            del self._unreleased[-messages.MAX_RELEASE :]

    async def _join(self, join: Message, *descriptors: Descriptor) -> list[Descriptor]:
        while True:
            try:
                self._channel = Channel(connect(self._socket), messages.FromKeeper)
                reply: Parcel = await self._channel.call(join, *descriptors)
            except Unavailable:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            joined = expect(reply, messages.Joined)
            self.connection, self.pid = joined.connection, joined.pid
            return list(reply.descriptors)


async def wait_until_served(control_dir: Path) -> None:
    while True:
        try:
            await Channel(connect(keeper_socket(control_dir)), messages.FromKeeper).call(messages.AwaitReady())
            return
        except Unavailable:
            await asyncio.sleep(RETRY_SECONDS)
