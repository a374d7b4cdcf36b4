"""The server's connection to its node's worker. While there is none, calls wait; each is safe to repeat."""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable

from stoker.api.errors import StokerError, Unavailable
from stoker.fuse_sidecar.keeper_link import RETRY_SECONDS, KeeperLink
from stoker.protocol import worker_messages as messages
from stoker.protocol.channel import Channel, Disconnected, Handler, Message, Parcel, expect
from stoker.protocol.descriptor import Descriptor

log = logging.getLogger(__name__)


class WorkerLink:
    def __init__(self, keeper: KeeperLink) -> None:
        self._keeper = keeper
        self._channel: Channel | None = None
        self._connected: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._problem = "no worker has answered yet"
        self._lost_at = time.monotonic()
        self.connection = b""
        """Differs for each connection, even of another server."""
        self.fetches_ranges = False

    async def stay_connected(self, handler: Handler, on_connect: Callable[[messages.Serving], None]) -> None:
        while True:
            try:
                connection = await self._keeper.connect_worker()
                channel = Channel(socket.socket(fileno=os.dup(connection.fd)), messages.FromWorker, handler)
                del connection
                serving = expect(await channel.call(messages.Hello()), messages.Serving)
            except StokerError as error:
                self._problem = str(error)
                await asyncio.sleep(RETRY_SECONDS if isinstance(error, Unavailable) else 1)
                continue
            on_connect(serving)
            self.fetches_ranges = serving.fetches_ranges
            self._channel, self.connection = channel, os.urandom(8)
            self._connected.set_result(None)
            self._connected = asyncio.get_running_loop().create_future()
            await asyncio.shield(channel.closed)
            self._channel, self.connection, self._lost_at = None, b"", time.monotonic()
            self._problem = "it closed the connection"
            log.info("lost the worker; hits go on, misses wait")

    async def call(
        self,
        message: Message,
        patience: float = math.inf,
        *,
        file: Descriptor | None = None,
        again: Message | None = None,
    ) -> Parcel:
        """`again` is what to send instead once the message may have been acted on."""
        began = time.monotonic()
        while True:
            if self._channel:
                try:
                    return await self._channel.call(message, *filter(None, [file]))
                except Disconnected:
                    message = again or message
            # From the loss and not from the call, so that a caller who tries again does not wait twice.
            lost_at = time.monotonic() if self._channel else self._lost_at
            deadline = min(began + patience, lost_at + self._keeper.deadline)
            done, _ = await asyncio.wait([self._connected], timeout=max(deadline - time.monotonic(), 0))
            if not done:
                raise Unavailable(f"no worker for {time.monotonic() - lost_at:.0f} s: {self._problem}")

    def notify(self, message: Message) -> None:
        if self._channel:
            self._channel.notify(message)
