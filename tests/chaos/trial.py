"""Puts a rig through faults, one at a time, and keeps the score.

A rig has `faults`, `loads`, `reports()` and `usage()`. A fault may return how long a container took to come back.
"""

import random
import time
from dataclasses import dataclass, field

_HUNG_SECONDS = 180


@dataclass
class Score:
    stalls: dict = field(default_factory=dict)
    """By fault, the longest call in each of its turns."""
    survived: int = 0
    errors: list = field(default_factory=list)
    usage: list = field(default_factory=list)

    def __str__(self):
        turns = sum(map(len, self.stalls.values()))
        longest = max(map(max, self.stalls.values()), default=0)
        lines = ["| Fault | Times | Median stall | Longest stall |", "| --- | --- | --- | --- |"]
        for name, stalls in sorted(self.stalls.items()):
            lines.append(f"| {name} | {len(stalls)} | {sorted(stalls)[len(stalls) // 2]:.2f} s | {max(stalls):.2f} s |")
        lines += [
            "",
            *(f"{when}: {usage}" for when, usage in zip(("At the start", "At the end"), self.usage, strict=False)),
        ]
        summary = (
            f"{self.survived} of {turns} faults survived, {len(self.errors)} errors, longest stall {longest:.2f} s"
        )
        return "\n".join([*lines, *self.errors[:20], summary])


def run(rig, seed, seconds=0):
    """Shuffled rounds of all the faults until the time is up; with no time, one round."""
    score, chance = Score(), random.Random(seed)
    _settle(rig, score, "the start", rounds=8)
    score.usage.append(rig.usage())
    for fault in _schedule(rig.faults, chance, seconds):
        name, before = fault.__name__.replace("_", " "), len(score.errors)
        away = fault(rig, chance)
        score.stalls.setdefault(name, []).append(stall := _settle(rig, score, name))
        score.survived += len(score.errors) == before
        outcome = "survived" if len(score.errors) == before else score.errors[before]
        print(
            f"{name}: {outcome}, {stall:.2f} s", f"(a container was away for {away:.0f} s)" if away else "", flush=True
        )
        if score.errors and "hangs" in score.errors[-1]:
            break
    score.usage.append(rig.usage())
    return score


def _schedule(faults, chance, seconds):
    end = time.monotonic() + seconds
    while True:
        for fault in chance.sample(faults, len(faults)):
            yield fault
            if seconds and time.monotonic() > end:
                return
        if not seconds:
            return


def _settle(rig, score, name, rounds=2):
    """Waits until every load has done a whole round after the fault. Returns the longest call since the last time."""
    since, longest, left = time.time(), 0, dict.fromkeys(rig.loads, rounds)
    while waiting := [load for load, count in left.items() if count > 0]:
        if time.time() > since + _HUNG_SECONDS:
            score.errors.append(f"after {name}, {waiting[0]} hangs")
            break
        time.sleep(0.2)
        for report in rig.reports():
            longest = max(longest, report["longest"])
            left[report["load"]] -= report["at"] > since
            if report["error"]:
                score.errors.append(f"after {name}, {report['load']}: {report['error']}")
    return longest
