"""Calling other workers, over connections that are kept for the next call."""

import asyncio
import hmac
import secrets
from collections import defaultdict

import msgspec
from crc32c import crc32c

from stoker.api.errors import PeerDown, from_reason
from stoker.cache_worker.peers.tls import tls_context
from stoker.cache_worker.peers.wire import Frame, Wire, proof
from stoker.cache_worker.tiers.payload import WORTH_A_THREAD
from stoker.protocol.addresses import split_address
from stoker.protocol.channel import Done, Failed, Message
from stoker.protocol.config import Member
from stoker.protocol.peer_messages import PROTOCOL, Challenge, Data, Proof, Reply

_CONNECT_SECONDS = 2
_MAX_IDLE = 256
_DECODER = msgspec.msgpack.Decoder(Reply | Challenge | Proof | Data | Done | Failed)


class PeerClient:
    def __init__(self, tls_dir: str = "") -> None:
        self.secret = ""
        self._tls = tls_context(tls_dir, server=False)
        self._idle: defaultdict[Member, list[Wire]] = defaultdict(list)

    async def call(self, member: Member, request: Message, patience: float | None) -> Frame:
        """Raises PeerDown, or what the peer's handler raised. The body of `Data` has been checked."""
        try:
            frame = await self._exchange(member, request, patience)
            if isinstance(frame.message, Data) and await _checksum(frame.body) != frame.message.crc32c:
                raise PeerDown("its bytes do not match their checksum")
        except PeerDown as error:
            raise PeerDown(f"worker {member.name} at {member.address}: {error}") from None
        if isinstance(frame.message, Failed):
            raise from_reason(frame.message.reason, frame.message.message)
        return frame

    async def _exchange(self, member: Member, request: Message, patience: float | None) -> Frame:
        while True:
            idle = self._idle[member]
            reused = bool(idle)
            wire = idle.pop() if idle else await self._connect(member)
            try:
                wire.send(request)
                frame = await wire.receive(patience)
            except BaseException as error:
                stale = reused and wire.closed and isinstance(error, PeerDown)
                wire.close()
                if stale:
                    continue
                raise
            if len(idle) < _MAX_IDLE:
                idle.append(wire)
            else:
                wire.close()
            return frame

    async def _connect(self, member: Member) -> Wire:
        if not member.address:
            raise PeerDown("it is not running")
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                host, port = split_address(member.address)
                connect = asyncio.get_running_loop().create_connection
                _, wire = await connect(lambda: Wire(_DECODER), host, port, ssl=self._tls)
        except OSError as error:
            raise PeerDown(error.strerror or "it does not answer") from None
        try:
            await self._introduce(wire, member.name)
        except BaseException:
            wire.close()
            raise
        return wire

    async def _introduce(self, wire: Wire, callee: str) -> None:
        challenge, nonce = (await wire.receive()).message, secrets.token_bytes(16)
        if not isinstance(challenge, Challenge) or challenge.protocol != PROTOCOL:
            raise PeerDown(f"it does not speak protocol {PROTOCOL}")
        wire.send(Proof(proof(self.secret, "caller", callee, challenge.nonce, nonce), nonce))
        answer, expected = (await wire.receive()).message, proof(self.secret, "callee", callee, challenge.nonce, nonce)
        if not isinstance(answer, Proof) or not hmac.compare_digest(answer.mac, expected):
            raise PeerDown("it has another secret, or another name")
        wire.trusted = True


async def _checksum(body: memoryview) -> int:
    return crc32c(body) if len(body) < WORTH_A_THREAD else await asyncio.to_thread(crc32c, body)
