from stoker.cache_worker.tiers.eviction import Ledger, Policy, Standing, Totals, charge, room, victims

SIZE = 4096
CAPACITY = 100 * charge(SIZE)


def ledger(name, policy, **counts):
    made = Ledger(Totals())
    made.policy = policy
    for standing, count in counts.items():
        for number in range(count):
            made.add(f"{name} {standing} {number}".encode(), SIZE, Standing[standing.upper()])
    return made


def evicted(ledgers, mine, wanted, rolling_limit=0):
    gone = []
    for holder, key, standing in victims(ledgers, rolling_limit * charge(SIZE), mine, wanted):
        holder.remove(key, standing)
        gone.append(key.decode())
    return gone


def test_obsolete_then_spare_then_idle_then_kept_and_windows_last():
    mine = Policy(in_use=True)
    used = ledger("used", mine, kept=1, ahead=1, spare=1, obsolete=1, rolling=2)
    idle = ledger("idle", Policy(priority=9), idle=1, spare=1)
    assert evicted([used, idle], mine, Standing.KEPT, rolling_limit=1) == [
        "used obsolete 0",
        "used rolling 0",
        "idle spare 0",
        "used spare 0",
        "idle idle 0",
        "used kept 0",
        "used rolling 1",
        "used ahead 0",
    ]


def test_idle_datasets_go_by_priority_and_then_by_age():
    policies = {"recent": Policy(last_used=2), "old": Policy(last_used=1), "valued": Policy(priority=1)}
    ledgers = [ledger(name, policy, idle=1) for name, policy in policies.items()]
    assert evicted(ledgers, Policy(), Standing.KEPT) == ["old idle 0", "recent idle 0", "valued idle 0"]


def test_a_spare_copy_never_displaces_an_only_copy():
    mine = Policy(priority=9, in_use=True)
    other = ledger("other", Policy(), idle=30, kept=20, spare=1)
    assert room([other], CAPACITY, False, mine, Standing.SPARE) == 50 * charge(SIZE)
    assert room([other], CAPACITY, False, mine, Standing.KEPT) == CAPACITY
    assert evicted([other], mine, Standing.SPARE) == ["other spare 0"]


def test_a_read_moves_a_file_to_the_back_and_wakes_an_idle_one():
    mine = ledger("a", Policy(), idle=2, kept=2)
    mine.touch(b"a kept 0")
    mine.touch(b"a idle 0")
    assert evicted([mine], None, Standing.KEPT) == ["a idle 1", "a kept 1", "a kept 0", "a idle 0"]


def test_areas_are_set_aside_only_while_they_are_needed():
    mine = Policy()
    assert room([ledger("a", mine, kept=10)], CAPACITY, False, mine, Standing.KEPT) == 90 * charge(SIZE)
    assert room([ledger("a", mine, kept=10)], CAPACITY, True, mine, Standing.KEPT) == 65 * charge(SIZE)
    assert room([ledger("a", mine, rolling=1)], CAPACITY, False, mine, Standing.KEPT) == CAPACITY - CAPACITY // 16
