"""One of a worker's further processes; `lanes` says what they are for."""

import asyncio
import errno
import os
import socket
import sys

import msgspec

from stoker.api.errors import StokerError
from stoker.api.objects import StoredObject
from stoker.api.source_config import SourceConfig
from stoker.cache_worker.allocation import tune_allocation
from stoker.cache_worker.filling.lanes import read_peer
from stoker.cache_worker.filling.source_link import SourceLink
from stoker.cache_worker.peers.client import PeerClient
from stoker.cache_worker.peers.server import PeerServer
from stoker.cache_worker.tiers.payload import Bytes, write_files
from stoker.protocol import lane_messages as messages
from stoker.protocol import process
from stoker.protocol.channel import Channel, Message, Parcel, refuse
from stoker.protocol.peer_messages import Absent

_LOOKS, _LOOK_SECONDS = 40, 0.025
_STRAGGLERS = 1 / 8


class Lane:
    def __init__(self, sock: socket.socket, tls_dir: str) -> None:
        self.channel = Channel(sock, messages.ToLane, self._handle)
        self._client = PeerClient(tls_dir)
        self._server = PeerServer(lambda request: self.channel.call(request.message), tls_dir)
        self._links: dict[str, SourceLink] = {}
        self._tickets: dict[int, Bytes | None] = {}
        self._begun: dict[int, asyncio.Task[StokerError | None]] = {}

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links.values()))

    async def _handle(self, parcel: Parcel) -> Message | None:
        match parcel.message:
            case messages.ReadSource(uid, stored, offset, length, ticket):
                self._tickets[ticket] = None
                self._hold(ticket, Bytes(await (await self._links[uid].get()).read(stored, offset, length)))
            case messages.ReadPeer(member, request, ticket):
                self._tickets[ticket] = None
                if isinstance(reply := await read_peer(self._client, member, request), Absent):
                    return reply
                self._hold(ticket, reply)
            case messages.Begin(uid, reads):
                return await self._begin(self._links[uid], reads)
            case messages.Finish(ticket):
                if failure := await self._begun[ticket]:
                    raise failure
            case messages.WriteFiles(files):
                try:
                    await asyncio.to_thread(write_files, {path: self._held(ticket) for ticket, path in files})
                except OSError as error:
                    return messages.Written(error.errno or errno.EIO)
                return messages.Written(0)
            case messages.Write(ticket, offset):
                try:
                    return messages.Written(0, await self._held(ticket).write(parcel.descriptors[0], offset))
                except OSError as error:
                    return messages.Written(error.errno or errno.EIO)
            case messages.Discard(tickets):
                for ticket in tickets:
                    self._tickets.pop(ticket, None)
                    if read := self._begun.pop(ticket, None):
                        read.cancel()
            case messages.UseSources(uid) if parcel.descriptors:
                fd = parcel.descriptors[0].fd
                configs = msgspec.msgpack.decode(os.pread(fd, os.fstat(fd).st_size, 0), type=tuple[SourceConfig, ...])
                self._links.setdefault(uid, SourceLink()).configure(configs)
            case messages.UseSources(uid):
                await self._links.pop(uid).close()
            case messages.Identify(name, secret):
                self._server.name, self._server.secret, self._client.secret = name, secret, secret
                for listener in parcel.descriptors:
                    process.spawn(self._server.serve(socket.socket(fileno=os.dup(listener.fd))))
            case _:
                await refuse(parcel)
        return None

    async def _begin(self, link: SourceLink, reads: list[tuple[int, StoredObject]]) -> messages.Arrived:
        """A store's slowest answers take many times as long as the rest, so they are not waited for."""

        async def read(ticket: int, stored: StoredObject) -> StokerError | None:
            try:
                self._tickets[ticket] = Bytes(await (await link.get()).read(stored, 0, stored.size))
            except StokerError as error:
                return error
            return None

        begun = {ticket: asyncio.ensure_future(read(ticket, stored)) for ticket, stored in reads}
        self._begun |= begun
        pending = set(begun.values())
        for _ in range(_LOOKS):
            _, pending = await asyncio.wait(pending, timeout=_LOOK_SECONDS)
            if len(pending) <= len(reads) * _STRAGGLERS:
                break
        return messages.Arrived([ticket for ticket in begun if ticket in self._tickets])

    def _held(self, ticket: int) -> Bytes:
        payload = self._tickets[ticket]
        assert payload
        return payload

    def _hold(self, ticket: int, payload: Bytes) -> None:
        if ticket in self._tickets:  # else the caller has given up
            self._tickets[ticket] = payload


async def serve(fd: int, tls_dir: str) -> None:
    tune_allocation()
    lane = Lane(socket.socket(fileno=fd), tls_dir)
    try:
        await asyncio.shield(lane.channel.closed)
    finally:
        await lane.close()


if __name__ == "__main__":
    process.run("worker", serve(int(sys.argv[1]), sys.argv[2]))
