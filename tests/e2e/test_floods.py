"""One mount's server asks for too much, or for nonsense. The others' reads go on."""

import asyncio
import contextlib
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from stoker.api.errors import StokerError
from stoker.api.source_config import SourceConfig
from stoker.cache_worker import loans
from stoker.cache_worker.filling.gate import LIMITS, Urgency
from stoker.fuse_sidecar.keeper import Keeper
from stoker.protocol import keeper_messages, worker_messages
from stoker.protocol.channel import Channel, Disconnected
from stoker.protocol.control_dir import keeper_socket
from stoker.protocol.descriptor import Descriptor
from stoker.protocol.sockets import connect
from stoker.protocol.worker_messages import Attach, Fetch, Hello, Lookup
from tests.e2e.mounts import MIB, epoch, fill
from tests.fuzzing import arbitrary
from tests.polling import eventually


@contextlib.asynccontextmanager
async def session(node, **attach):
    with contextlib.closing(Channel(connect(node.socket), worker_messages.FromWorker)) as channel:
        await channel.call(Attach(**{"dataset": "data"} | attach))
        await channel.call(Hello())
        yield channel


async def fetch(channel, key, **more):
    return await channel.call(Fetch(key, (await channel.call(Lookup(key))).message.entry.id, 0, **more))


async def test_a_flood_of_misses_does_not_go_before_another_mounts(cluster, s3):
    flood, mine = fill(s3, 2000, 1), fill(s3, 1, 100, "mine")
    folder = (node := cluster.start(1)[0]).mount()
    folder.sealed()
    s3.latency = 1
    async with session(node) as channel:
        calls = asyncio.gather(*(fetch(channel, key) for key in flood), return_exceptions=True)
        await eventually(lambda: s3.count("GET"))
        await asyncio.to_thread(epoch, folder, mine)
    await calls
    asked = [request.key for request in s3.requests if request.op == "GET"]
    assert asked.index("mine/0000") < 3 * LIMITS[Urgency.DEMAND].reads


def test_a_dataset_whose_store_is_silent_does_not_stop_another(cluster, s3):
    files, stuck = fill(s3, 20, 100), fill(s3, 300, 1, "stuck")
    cluster.dataset("other")
    node = cluster.start(1)[0]
    waiting, reading = node.mount(), node.mount(dataset="other")
    for key in stuck:
        s3.fail("silence", op="GET", key=key)
    with ThreadPoolExecutor(len(stuck)) as pool:
        reads = [pool.submit((waiting / key).read_bytes) for key in stuck]
        try:
            asyncio.run(eventually(lambda: s3.in_flight >= LIMITS[Urgency.DEMAND].reads))
            epoch(reading, files)
            assert not any(read.done() for read in reads)
        finally:
            s3.heal()


async def test_a_server_cannot_keep_the_workers_memory(cluster, s3):
    (key,) = fill(s3, 1, 4 * MIB)
    async with session(cluster.start(1)[0]) as channel:
        await fetch(channel, key)
        kept = [(await fetch(channel, key, in_memory=True)).descriptors[0] for _ in range(50)]
        assert 0 < sum(os.fstat(each.fd).st_size for each in kept) <= loans.MAX_BYTES
    await eventually(lambda: not any(os.fstat(each.fd).st_size for each in kept))


@pytest.mark.parametrize("mount_id", ["", "abc"], ids=["reading", "writing"])
async def test_any_well_formed_message_gets_an_answer_and_harms_no_other_mount(cluster, s3, mount_id):
    files, chance = fill(s3, 5, 100), random.Random(0)
    cluster.dataset("own", sources=(SourceConfig(uri=s3.uri("own"), trusted=True, writable=True),))
    s3.put("own/a", b"bytes")
    folder = (node := cluster.start(1)[0]).mount()
    async with session(node, dataset="own", mount=mount_id) as channel:
        known = [(await channel.call(Lookup("a"))).message.entry.id]
        for _ in range(1500):
            message = arbitrary(worker_messages.ToWorker, chance, known)
            try:
                reply = (await channel.call(message)).message
                known += [reply.node] if hasattr(reply, "node") and reply.node not in known else []
            except StokerError as error:
                assert not isinstance(error, Disconnected), message
                assert "internal error" not in str(error), (message, node.log.read_text())
    await asyncio.to_thread(epoch, folder, files)


async def test_a_keeper_answers_any_well_formed_message_and_gives_one_connection_at_a_time(tmp_path, cluster, s3):
    fill(s3, 1, 1)
    node, chance = cluster.start(1)[0], random.Random(0)
    with contextlib.closing(keeper := Keeper(tmp_path, node.socket, Attach(dataset="data"))):
        keeper.listen()
        client = Channel(connect(keeper_socket(tmp_path)), keeper_messages.FromKeeper)
        messages = [arbitrary(keeper_messages.ToKeeper, chance, [os.getpid()]) for _ in range(500)]
        calls = [asyncio.ensure_future(client.call(each)) for each in messages]
        connecting = [
            call for call, each in zip(calls, messages, strict=True) if each == keeper_messages.ConnectWorker()
        ]
        ends = [socket.socket(fileno=os.dup(each.descriptors[0].fd)) for each in await asyncio.gather(*connecting)]
        assert len(ends) > 10
        assert [end.recv(1) for end in ends[:-1]] == [b""] * (len(ends) - 1)
        assert not client.closed.done()
        client.close()
        assert "internal error" not in str(await asyncio.gather(*calls, return_exceptions=True))


async def test_a_file_whose_close_waits_does_not_hold_up_a_keeper(tmp_path, mount, s3):
    """Its last close waits for an upload here, as it would for a server that never answers."""
    folder = mount("--writable")
    s3.fail("silence", op="PUT")
    file = Descriptor(os.open(folder / "file", os.O_WRONLY | os.O_CREAT))
    with contextlib.closing(keeper := Keeper(tmp_path, tmp_path / "none", Attach(dataset="data"))):
        keeper.listen()
        with contextlib.closing(Channel(connect(keeper_socket(tmp_path)), keeper_messages.FromKeeper)) as client:
            try:
                await client.call(keeper_messages.Release([]), file)
                await eventually(lambda: s3.count("PUT"))
                await client.call(keeper_messages.Release([]))
                assert not s3.history
            finally:
                s3.heal()
