"""Pure functions from what the workers report to the status of a resource."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

from stoker.api.cache_runtime import CacheRuntimeStatus
from stoker.api.dataset import DatasetStatus, Phase
from stoker.api.names import API_VERSION
from stoker.api.quantities import format_size
from stoker.api.resource import Condition, Manifest
from stoker.operator.reconcile import DatasetState, RuntimeState
from stoker.protocol import status as reported
from stoker.protocol.status import Problem

MAX_MESSAGE = 1024
LOST_SHOWN = 16


@dataclass(frozen=True)
class Workers:
    """The workers of one runtime."""

    wanted: int
    answers: dict[str, reported.WorkerStatus]
    """By the name of the node."""

    def reports(self, state: DatasetState) -> dict[str, reported.DatasetStatus]:
        """What each says of this Dataset, as it is now declared."""
        return {
            node: report
            for node, answer in self.answers.items()
            for report in answer.datasets
            if report.uid == state.resource["metadata"]["uid"] and report.generation == state.generation
        }


def runtime_status(state: RuntimeState, workers: Workers, now: str) -> CacheRuntimeStatus:
    problem, answers = state.problem, workers.answers.values()
    if not problem and workers.wanted <= sum(answer.client for answer in answers):
        problem = Problem(reason="NoMatchingNode", message="no node matches the nodeSelector and tolerations")
    if not problem and len(answers) < workers.wanted:
        problem = Problem(reason="WorkersNotReady", message=f"{len(answers)} of {workers.wanted} workers answer")
    return CacheRuntimeStatus(
        observed_generation=state.resource["metadata"]["generation"],
        conditions=[_ready(state.resource, now, problem)],
        workers=workers.wanted,
        ready_workers=len(answers),
        capacity=format_size(sum(answer.cache_size for answer in answers if not answer.client)),
        used=format_size(sum(answer.cache_used for answer in answers if not answer.client)),
    )


def dataset_status(state: DatasetState, workers: Workers, now: str) -> DatasetStatus:
    previous, reports = state.resource.get("status", {}), workers.reports(state)
    lost = {
        *previous.get("lostSnapshots", []),
        *(each for report in reports.values() for each in report.lost_snapshots),
    }
    lasting = {
        "observed_generation": state.resource["metadata"]["generation"],
        "lost_snapshots": sorted(lost)[-LOST_SHOWN:] or None,
        "preload_job": previous.get("preloadJob", state.preload_job),
    }
    return _measured(state, workers, reports, now).model_copy(update=lasting)


def lost_snapshot_events(dataset: Manifest, status: DatasetStatus, now: str) -> list[Manifest]:
    """For those that the stored status lacks. Each has a fixed name, so a second try makes no second event."""
    about = {key: dataset["metadata"][key] for key in ("namespace", "name", "uid")}
    return [
        {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {
                "namespace": about["namespace"],
                "name": f"{about['name']}.{sha256(snapshot.encode()).hexdigest()[:16]}",
            },
            "involvedObject": {"apiVersion": API_VERSION, "kind": dataset["kind"], **about},
            "type": "Warning",
            "reason": "SnapshotLost",
            "message": f"the worker listing snapshot {snapshot} went away: pods that used it now see the newest",
            "source": {"component": "stoker-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        for snapshot in status.lost_snapshots or []
        if snapshot not in dataset.get("status", {}).get("lostSnapshots", [])
    ]


def _measured(
    state: DatasetState, workers: Workers, reports: dict[str, reported.DatasetStatus], now: str
) -> DatasetStatus:
    def unusable(phase: Phase, problem: Problem) -> DatasetStatus:
        return DatasetStatus(conditions=[_ready(state.resource, now, problem)], phase=phase)

    if state.problem:
        return unusable("Failed", state.problem)
    failures = [(node, report.problem) for node, report in reports.items() if report.problem]
    serving = [report for report in reports.values() if report.snapshot and not report.problem]
    if not serving:
        return unusable("Failed", failures[0][1]) if failures else unusable("Pending", _awaited(state, workers))

    # Ids sort by time. A worker that has not yet copied the listing knows of no keys left out.
    newest = max(serving, key=lambda report: (report.sealed, report.snapshot, report.files, report.left_out_count))
    owned = sum(report.owned_bytes for node, report in reports.items() if not workers.answers[node].client)
    cached = min(owned, newest.total_bytes)
    notes = [f"fails on node {node}: {problem.message}" for node, problem in failures[:1]]
    notes += [f"the last refresh failed: {each.refresh_problem}" for each in reports.values() if each.refresh_problem][
        :1
    ]
    if newest.left_out_count:
        notes.append(f"keys left out because they cannot be file names: {newest.left_out_count}")
    return DatasetStatus(
        conditions=[_ready(state.resource, now, None, note="; ".join(notes))],
        phase="Ready" if newest.sealed else "Scanning",
        snapshot=newest.snapshot,
        files=newest.files,
        total_bytes=newest.total_bytes,
        size=format_size(newest.total_bytes),
        cached_bytes=cached,
        cached=f"{100 * cached // max(newest.total_bytes, 1)}%",
    )


def _awaited(state: DatasetState, workers: Workers) -> Problem:
    if workers.answers:
        return Problem(reason="Connecting", message="waiting for the source to answer")
    message = f"no worker answers: see `kubectl get cacheruntime {state.runtime}`"
    return Problem(reason="NoWorker", message=message)


def _ready(resource: Manifest, now: str, problem: Problem | None, note: str = "") -> Condition:
    if problem:
        return condition(resource, "Ready", False, problem.reason, problem.message, now)
    return condition(resource, "Ready", True, "Serving", note, now)


def condition(resource: Manifest, kind: str, holds: bool, reason: str, message: str, now: str) -> Condition:
    status: Literal["True", "False"] = "True" if holds else "False"
    for previous in resource.get("status", {}).get("conditions", []):
        if (previous["type"], previous["status"]) == (kind, status):
            now = previous["lastTransitionTime"]
    return Condition(type=kind, status=status, reason=reason, message=message[:MAX_MESSAGE], last_transition_time=now)
