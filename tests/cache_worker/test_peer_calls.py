import asyncio
import contextlib
import os

import pytest

from stoker.api.errors import PeerDown, Unavailable, VersionGone
from stoker.cache_worker.peers import wire
from stoker.cache_worker.peers.client import PeerClient
from stoker.cache_worker.peers.server import PeerServer
from stoker.protocol.addresses import listen, split_address
from stoker.protocol.channel import Parcel
from stoker.protocol.config import Member
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.peer_messages import Extent, Free
from tests.ports import free_port

CONTENT = os.urandom(1 << 20)
SECRET = "known to both"


@pytest.fixture
async def peer(monkeypatch):
    async def handle(parcel):
        handled.append(parcel.message.path)
        if parcel.message.path == "gone":
            raise VersionGone("replaced")
        if parcel.message.path == "slow":
            await asyncio.sleep(20 * wire.TICK_SECONDS)
        return Parcel(Extent(0, len(CONTENT)), [file])

    monkeypatch.setattr(wire, "TICK_SECONDS", 0.05)
    handled, file = [], Descriptor(os.memfd_create("block"))
    os.write(file.fd, CONTENT)
    server, member = PeerServer(handle), Member(name="peer", address=f"127.0.0.1:{free_port()}")
    server.name, server.secret = member.name, SECRET
    serving = asyncio.create_task(server.serve(listen(member.address, "peers")))
    yield member, handled
    serving.cancel()


async def call(member, path="", secret=SECRET, patience=None):
    client = PeerClient()
    client.secret = secret
    return (await client.call(member, Free("uid", path), patience)).body


@contextlib.asynccontextmanager
async def relayed(member, change):
    """The same peer, with `change` applied to each piece that passes either way."""

    async def copy(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while piece := await reader.read(1 << 16):
                writer.write(change(piece))

    async def relay(reader, writer):
        their_reader, their_writer = await asyncio.open_connection(*split_address(member.address))
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    server = await asyncio.start_server(relay, "127.0.0.1")
    with contextlib.closing(server):
        yield Member(name=member.name, address=f"127.0.0.1:{server.sockets[0].getsockname()[1]}")


async def test_bytes_and_errors_arrive_and_the_secret_never_travels(peer):
    seen = []
    async with relayed(peer[0], lambda piece: seen.append(piece) or piece) as member:
        assert await call(member) == CONTENT
        with pytest.raises(VersionGone, match="replaced"):
            await call(member, "gone")
    assert SECRET.encode() not in b"".join(seen)


async def test_another_secret_or_name_is_refused_before_any_request(peer):
    member, handled = peer
    for wrong in (call(member, secret="guessed"), call(Member(name="other", address=member.address))):
        with pytest.raises(PeerDown, match="another secret, or another name"):
            await wrong
    assert not handled


async def test_a_changed_byte_is_caught(peer):
    async with relayed(peer[0], lambda piece: piece.replace(CONTENT[9000:9008], bytes(8))) as member:
        with pytest.raises(PeerDown, match="checksum"):
            await call(member)


async def test_a_peer_that_stops_in_mid_answer_is_given_up(peer):
    async with relayed(peer[0], lambda piece: b"" if len(piece) > 1000 else piece) as member:
        with pytest.raises(PeerDown):
            await call(member)


async def test_a_peer_that_is_working_is_waited_for_up_to_the_callers_patience(peer):
    assert await call(peer[0], "slow") == CONTENT
    with pytest.raises(Unavailable):
        await call(peer[0], "slow", patience=2 * wire.TICK_SECONDS)
