import asyncio
from types import SimpleNamespace

import pytest

from stoker.api.objects import StoredObject
from stoker.cache_worker.filling import lanes
from stoker.cache_worker.filling.gate import Urgency
from stoker.protocol.cache_files import BLOCK_SIZE
from stoker.protocol.config import RuntimeConfig, WorkerConfig


class Link:
    async def get(self):
        return self

    async def read(self, stored, offset, length):
        return bytes(length)


@pytest.mark.parametrize(
    ("size", "urgency", "busy_share", "cores", "started"),
    [
        (1000, Urgency.DEMAND, 1.0, 4, 0),
        (1000, Urgency.PRELOAD, 0.1, 2, 1),
        (BLOCK_SIZE, Urgency.READ_AHEAD, 0.3, 4, 0),
        (BLOCK_SIZE, Urgency.READ_AHEAD, 0.9, 4, 1),
        (BLOCK_SIZE, Urgency.READ_AHEAD, 0.9, 2, 0),
    ],
)
async def test_a_further_process_starts_only_for_work_that_repays_it(
    monkeypatch, size, urgency, busy_share, cores, started
):
    children, now = [], 0

    async def run_child(*arguments):
        children.append(arguments)
        await asyncio.Event().wait()

    clock = SimpleNamespace(monotonic=lambda: now, thread_time=lambda: 100 + busy_share * now)
    monkeypatch.setattr(lanes, "time", clock)
    monkeypatch.setattr(lanes.os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr(lanes, "run_child", run_child)
    worker = lanes.Lanes(None, None, None, "")
    worker.configure(WorkerConfig(runtime=RuntimeConfig(tiers=(), processes=2)))
    while (now := now + 1) < 10:
        await worker.read_source("data", Link(), StoredObject("key", size, "1", 0), 0, urgency)
        await asyncio.sleep(0)
    await worker.close()
    assert len(children) == started


@pytest.mark.parametrize(("cores", "width"), [(2, 1), (4, 2)])
async def test_a_process_that_has_no_core_adds_to_the_reads_in_flight_only_once_it_runs(monkeypatch, cores, width):
    monkeypatch.setattr(lanes.os, "sched_getaffinity", lambda _: set(range(cores)))
    worker = lanes.Lanes(None, None, None, "")
    worker.configure(WorkerConfig(runtime=RuntimeConfig(tiers=(), processes=2)))
    try:
        assert worker.source_gate.width == width
        await worker.read_source("data", Link(), StoredObject("key", 1000, "1", 0), 0, Urgency.PRELOAD)
        async with asyncio.timeout(30):
            while not worker.is_started:
                await asyncio.sleep(0.02)
        assert worker.source_gate.width == 2
    finally:
        await worker.close()
