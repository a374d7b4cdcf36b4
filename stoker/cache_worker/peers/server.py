"""Answering other workers. All of a worker's processes run one of these, on the same listening socket."""

import asyncio
import hmac
import secrets
import socket

import msgspec
from crc32c import crc32c

from stoker.api.errors import PeerDown, Unavailable
from stoker.cache_worker.peers.tls import tls_context
from stoker.cache_worker.peers.wire import Wire, proof
from stoker.cache_worker.tiers.payload import FilePart
from stoker.protocol.channel import Failed, Handler, Parcel, answer
from stoker.protocol.peer_messages import Challenge, Data, Extent, Proof, Request
from stoker.protocol.process import spawn

_IDLE_TICKS = 120
_SENDING = 24
"""Large bodies in memory at once."""
_SEND_SECONDS = 10
_DECODER = msgspec.msgpack.Decoder(Request | Proof)


class PeerServer:
    def __init__(self, handler: Handler, tls_dir: str = "") -> None:
        """The handler answers with `Extent` to have a file's bytes sent."""
        self.name = self.secret = ""
        self._handler = handler
        self._tls = tls_context(tls_dir, server=True)
        self._sending = asyncio.Semaphore(_SENDING)

    async def serve(self, listener: socket.socket) -> None:
        serve_one = self._serve

        class Accepted(Wire):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(transport)
                spawn(serve_one(self))

        server = await asyncio.get_running_loop().create_server(
            lambda: Accepted(_DECODER), sock=listener, backlog=4096, ssl=self._tls
        )
        try:
            await asyncio.Future()
        finally:
            server.close()

    async def _serve(self, wire: Wire) -> None:
        try:
            if await self._admit(wire):
                while True:
                    await self._answer(wire, Parcel((await wire.receive(silent_ticks=_IDLE_TICKS)).message))
        except (PeerDown, TimeoutError):
            pass
        finally:
            wire.close()

    async def _admit(self, wire: Wire) -> bool:
        nonce = secrets.token_bytes(16)
        wire.send(Challenge(nonce))
        theirs = (await wire.receive()).message
        if not isinstance(theirs, Proof):
            return False
        expected = proof(self.secret, "caller", self.name, nonce, theirs.nonce)
        wire.trusted = bool(self.secret) and hmac.compare_digest(theirs.mac, expected)
        wire.send(Proof(proof(self.secret, "callee", self.name, nonce, theirs.nonce) if wire.trusted else b""))
        await asyncio.sleep(0)  # lets a refusal leave
        return wire.trusted

    async def _answer(self, wire: Wire, request: Parcel) -> None:
        with wire.working():  # a disk that hangs after this is the worker's own silence
            reply = await answer(self._handler, request)
        if not isinstance(reply.message, Extent):
            wire.send(reply.message)
            return
        part = FilePart(reply.descriptors[0], reply.message.offset, reply.message.length)
        try:
            if body := part.read_at_once():
                wire.send(Data(part.checked(crc32c(body))), body)
                return
            async with self._sending:
                wire.send(*await asyncio.to_thread(_read, part))
                await asyncio.wait_for(wire.drained(), _SEND_SECONDS)
        except TimeoutError:
            raise
        except OSError as error:
            wire.send(Failed(Unavailable.__name__, f"{self.name} cannot read its cache: {error}"))


def _read(part: FilePart) -> tuple[Data, bytes]:
    body = part.read()
    return Data(part.checked(crc32c(body))), body
