"""The first process's end of one lane, and of the bytes that the lane holds for it."""

import asyncio
import itertools
import os
from collections.abc import Sequence

import msgspec

from stoker.api.objects import StoredObject
from stoker.api.source_config import SourceConfig
from stoker.cache_worker.tiers.payload import write_all
from stoker.protocol import lane_messages as messages
from stoker.protocol.channel import Channel, Message, expect
from stoker.protocol.descriptor import Descriptor


class LaneLink:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.busy = 0
        self.sources: dict[str, tuple[SourceConfig, ...]] = {}
        self._loop = asyncio.get_running_loop()
        self._discarded: list[int] = []

    def use_sources(self, uid: str, configs: tuple[SourceConfig, ...]) -> None:
        if self.sources.get(uid) is not configs:
            self.sources[uid], file = configs, Descriptor(os.memfd_create("stoker-sources"))
            write_all(file, msgspec.msgpack.encode(configs), 0)
            self.channel.notify(messages.UseSources(uid), file)

    async def begin(self, uid: str, reads: Sequence[tuple["Ticket", StoredObject]]) -> set[int]:
        """The numbers of the tickets whose objects have arrived. The other reads have failed, or go on."""
        self.busy += len(reads)
        try:
            reply = await self.channel.call(messages.Begin(uid, [(ticket.number, stored) for ticket, stored in reads]))
        finally:
            self.busy -= len(reads)
        return set(expect(reply, messages.Arrived).tickets)

    async def write(self, request: Message, *file: Descriptor) -> int:
        written = expect(await self.channel.call(request, *file), messages.Written)
        if written.errno:
            raise OSError(written.errno, os.strerror(written.errno))
        return written.crc32c

    def discard(self, ticket: int) -> None:
        if not self._discarded and not self._loop.is_closed():
            self._loop.call_later(0.005, self._send_discards)
        self._discarded.append(ticket)

    def _send_discards(self) -> None:
        tickets, self._discarded = self._discarded, []
        self.channel.notify(messages.Discard(tickets))


class Ticket:
    """The lane keeps the bytes, or goes on reading them, for as long as this exists."""

    _numbers = itertools.count()

    def __init__(self, lane: LaneLink) -> None:
        self.number = next(self._numbers)
        self._lane = lane

    async def finish(self) -> None:
        """Wait for a read that `begin` started, and raise its failure."""
        await self._lane.channel.call(messages.Finish(self.number))

    async def write(self, file: Descriptor, offset: int) -> int:
        return await self._lane.write(messages.Write(self.number, offset), file)

    def __del__(self) -> None:
        self._lane.discard(self.number)
