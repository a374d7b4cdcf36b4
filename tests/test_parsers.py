"""Seeded property tests of the parsers that Stoker has of its own."""

import asyncio
import contextlib
import errno
import os
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stoker.api.errors import BadInput, Refusal
from stoker.cache_worker.peers.wire import Wire
from stoker.cli import order_file
from stoker.fuse_sidecar.engines.direct import DirectEngine
from stoker.fuse_sidecar.engines.direct_writable import WritableEngine
from stoker.fuse_sidecar.kernel import IN_HEADER, OUT_HEADER, Op
from stoker.operator.annotations import check_names, chosen_containers, sidecar_resources
from stoker.protocol import keeper_messages, peer_messages, worker_messages
from stoker.protocol.channel import Channel
from stoker.protocol.keeper_messages import Connection
from tests.fuzzing import arbitrary

seeded = settings(
    derandomize=not os.environ.get("STOKER_FUZZ"),
    max_examples=int(os.environ.get("STOKER_FUZZ", 150)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
UNANSWERED = (Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT)


@st.composite
def damaged(draw, kind):
    """A real packet, with some of its bytes changed, cut off or added."""
    packet = bytearray(msgspec.msgpack.encode((1, arbitrary(kind, draw(st.randoms(use_true_random=True)), []))))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(packet)))
        packet[start : start + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(packet) or b"\0"


class Refusing(Mock):
    """A file system that has nothing."""

    def _get_child_mock(self, name, **_):
        if name in ("files", "owner", "forget", "release", "usage"):
            return Refusing(return_value=None)
        return AsyncMock(side_effect=Refusal(errno.ENOENT))


@seeded
@pytest.mark.parametrize("engine", [DirectEngine, WritableEngine])
@given(st.lists(st.tuples(st.sampled_from([*Op, 0, 99, 4096]), st.integers(0, 2**64 - 1), st.binary(max_size=90))))
def test_each_fuse_request_gets_one_whole_answer_whatever_its_body(engine, requests):
    async def answers():
        ours, device = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with ours, device:
            keeper = SimpleNamespace(device=SimpleNamespace(fd=device.fileno()), connection=Connection())
            serving = engine(Refusing(), keeper)
            for number, (opcode, node, body) in enumerate(requests):
                ours.send(IN_HEADER.pack(IN_HEADER.size + len(body), opcode, 2 * number + 2, node) + body)
                serving.take_requests()
                with contextlib.suppress(BlockingIOError):
                    while True:
                        yield ours.recv(1 << 20)

    async def collect():
        return [answer async for answer in answers()]

    replies = asyncio.run(collect())
    headers = [OUT_HEADER.unpack_from(reply) for reply in replies]
    assert [length for length, _, _ in headers] == [len(reply) for reply in replies]
    assert all(-512 < error <= 0 for _, error, _ in headers)
    asked = [2 * number + 2 for number, (opcode, _, _) in enumerate(requests) if opcode not in UNANSWERED]
    assert [unique for _, _, unique in headers] == asked


@seeded
@pytest.mark.parametrize("kind", [worker_messages.ToWorker, keeper_messages.ToKeeper], ids=["worker", "keeper"])
@given(st.data())
def test_a_damaged_packet_is_a_valid_message_or_ends_the_connection(kind, data):
    async def receive(packet):
        async def handle(parcel):
            handled.append(parcel.message)

        asyncio.get_running_loop().set_exception_handler(lambda _, context: escaped.append(context))
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            theirs.send(packet)
            channel = Channel(ours, kind, handle)
            theirs.shutdown(socket.SHUT_WR)
            await asyncio.wait_for(channel.closed, 10)

    handled, escaped = [], []
    asyncio.run(receive(data.draw(damaged(kind) | st.binary(min_size=1))))
    assert not escaped
    assert all(msgspec.msgpack.decode(msgspec.msgpack.encode(each), type=type(each)) is not None for each in handled)


@seeded
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300), st.binary(max_size=300))), st.integers(1, 50))
def test_a_stranger_gets_no_large_buffer_from_a_peer_connection(frames, step):
    stream = b"".join(head.to_bytes(4) + body.to_bytes(4) + rest for head, body, rest in frames)
    wire = Wire(msgspec.msgpack.Decoder(peer_messages.Request | peer_messages.Proof))
    wire.connection_made(Mock())
    while stream and not wire.closed:
        buffer = wire.get_buffer(-1)
        assert 0 < len(buffer) <= 256
        count = min(len(buffer), len(stream), step)
        buffer[:count], stream = stream[:count], stream[count:]
        wire.buffer_updated(count)


KEYS = [f"stoker.dev/{name}" for name in ("datasets", "containers", "sidecar-cpu-limit", "sidecar-memory-request")]


@seeded
@given(
    st.dictionaries(
        st.sampled_from(KEYS) | st.text().map("stoker.dev/".__add__), st.text() | st.text("019.-eEmMiGB ,a")
    )
)
def test_any_annotations_give_usable_settings_or_one_line(annotations):
    try:
        check_names(annotations)
        chosen, resources = chosen_containers(annotations, ["a", "m"]), sidecar_resources(annotations, {})
    except BadInput as error:
        refusal = str(error)
    else:
        assert set(chosen) <= {"a", "m"}
        assert all(amount.rstrip("mMi").isdecimal() for bound in resources.values() for amount in bound.values())
        return
    assert len(refusal.splitlines()) == 1


@seeded
@given(
    st.lists(st.sampled_from([b"a", b"/", b"..", b"\r", b"\n", b" ", b"\0", b"\xef\xbb\xbf", b"\xff"]) | st.binary())
)
def test_any_order_file_gives_paths_inside_the_mount_or_one_line(tmp_path, monkeypatch, pieces):
    root = os.fsencode(tmp_path / "mount")
    os.makedirs(root, exist_ok=True)
    monkeypatch.setattr("stoker.client.order._tell", lambda folder, _: b"" if folder == root else None)
    (tmp_path / "order").write_bytes(b"".join(pieces))
    try:
        found, paths = order_file.read_order(tmp_path / "order", tmp_path / "mount")
    except BadInput as error:
        refusal = str(error)
    else:
        assert found == root
        assert all(not {b"", b".", b".."} & set(path.split(b"/")) and b"\0" not in path for path in paths)
        return
    assert len(refusal.splitlines()) == 1
