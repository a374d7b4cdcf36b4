import asyncio

import pytest

from stoker.cache_worker.filling.gate import ALLOWANCE, LIMITS, Gate, Urgency

DEMAND, READ_AHEAD, PRELOAD = Urgency
ALL_BYTES = LIMITS[DEMAND].bytes


class Reads:
    """Reads that stay in flight until they are cancelled."""

    def __init__(self):
        self.gate, self.started, self.tasks = Gate(), [], []

    async def ask(self, urgency, size, party=""):
        async def read():
            async with self.gate.passage(urgency, size, party):
                self.started.append(urgency)
                await asyncio.Event().wait()

        self.tasks.append(asyncio.create_task(read()))
        await asyncio.sleep(0)  # the read's turn to reach the gate
        return self.tasks[-1]

    async def end(self, *tasks):
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
async def reads():
    made = Reads()
    yield made
    await made.end(*made.tasks)


@pytest.mark.parametrize("urgency", Urgency)
@pytest.mark.parametrize("bound", ["reads", "bytes"])
async def test_a_read_past_the_limit_waits_for_one_to_end(reads, urgency, bound):
    count, size = (LIMITS[urgency].reads, 1) if bound == "reads" else (4, LIMITS[urgency].bytes // 4)
    for _ in range(count + 2):
        await reads.ask(urgency, size)
    assert len(reads.started) == count
    await reads.end(reads.tasks[0])
    assert len(reads.started) == count + 1


async def test_a_preload_at_its_limit_leaves_room_for_readers(reads):
    await reads.ask(PRELOAD, LIMITS[PRELOAD].bytes)
    for urgency in (PRELOAD, READ_AHEAD, DEMAND):
        await reads.ask(urgency, 1)
    assert reads.started == [PRELOAD, READ_AHEAD, DEMAND]


async def test_the_most_urgent_goes_first_whenever_it_came(reads):
    blocker = await reads.ask(DEMAND, ALL_BYTES)
    for urgency in reversed(Urgency):
        await reads.ask(urgency, 1)
    await reads.end(blocker)
    assert reads.started[1:] == list(Urgency)


async def test_small_reads_wait_behind_a_large_one_until_it_gives_up(reads):
    await reads.ask(DEMAND, 1)
    large = await reads.ask(DEMAND, ALL_BYTES)
    await reads.ask(DEMAND, 1)
    await reads.ask(PRELOAD, 1)
    assert reads.started == [DEMAND]
    await reads.end(large)
    assert reads.started == [DEMAND, DEMAND, PRELOAD]


@pytest.mark.parametrize("admitted", [False, True])
async def test_a_cancelled_waiter_leaves_the_budget_as_it_was(reads, admitted):
    async with reads.gate.passage(DEMAND, ALL_BYTES):
        waiter = await reads.ask(DEMAND, 1)
        if not admitted:
            waiter.cancel()
    await reads.end(waiter)
    await reads.ask(DEMAND, ALL_BYTES)
    await reads.ask(DEMAND, 1)
    assert reads.started == [DEMAND]


async def test_a_party_whose_reads_never_end_leaves_the_others_their_allowance_and_the_next_turn(reads):
    stuck = [await reads.ask(DEMAND, ALL_BYTES // 4) for _ in range(6)]
    for size in (ALLOWANCE.bytes, 1):
        await reads.ask(DEMAND, size, "other")
    assert len(reads.started) == 5
    await reads.end(stuck[0])
    await asyncio.sleep(0)
    assert len(reads.started) == 6
