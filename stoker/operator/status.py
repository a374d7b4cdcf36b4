"""Pure functions from what the workers report to the status of a resource."""

from dataclasses import dataclass

from stoker.api.cache_runtime import CacheRuntimeStatus
from stoker.api.dataset import DatasetStatus, Phase
from stoker.api.quantities import format_size
from stoker.api.resource import Condition, Manifest
from stoker.operator.reconcile import DatasetState, RuntimeState
from stoker.protocol import status as reported
from stoker.protocol.status import Problem

MAX_MESSAGE = 1024


@dataclass(frozen=True)
class Workers:
    """The workers of one runtime."""

    wanted: int
    answers: dict[str, reported.WorkerStatus]
    """By the name of the node."""


def runtime_status(state: RuntimeState, workers: Workers, now: str) -> CacheRuntimeStatus:
    problem, answers = state.problem, workers.answers.values()
    if not problem and not workers.wanted:
        problem = Problem(reason="NoMatchingNode", message="no node matches the nodeSelector and tolerations")
    if not problem and len(answers) < workers.wanted:
        problem = Problem(reason="WorkersNotReady", message=f"{len(answers)} of {workers.wanted} workers answer")
    return CacheRuntimeStatus(
        observed_generation=state.resource["metadata"]["generation"],
        conditions=[_ready(state.resource, now, problem)],
        workers=workers.wanted,
        ready_workers=len(answers),
        capacity=format_size(sum(answer.cache_size for answer in answers)),
        used=format_size(sum(answer.cache_used for answer in answers)),
    )


def dataset_status(state: DatasetState, workers: Workers, now: str) -> DatasetStatus:
    """Each worker caches by itself, so the figures are those of the fullest."""
    metadata = state.resource["metadata"]

    def unusable(phase: Phase, problem: Problem) -> DatasetStatus:
        conditions = [_ready(state.resource, now, problem)]
        return DatasetStatus(observed_generation=metadata["generation"], conditions=conditions, phase=phase)

    if state.problem:
        return unusable("Failed", state.problem)
    reports = {
        node: report
        for node, answer in workers.answers.items()
        for report in answer.datasets
        if report.uid == metadata["uid"] and report.generation == state.generation
    }
    failures = [(node, report.problem) for node, report in reports.items() if report.problem]
    serving = [report for report in reports.values() if report.snapshot and not report.problem]
    if not serving:
        return unusable("Failed", failures[0][1]) if failures else unusable("Pending", _awaited(state, workers))

    best = max(serving, key=lambda report: (report.sealed, report.cached_bytes, report.files))
    notes = [f"fails on node {node}: {problem.message}" for node, problem in failures[:1]]
    if best.left_out_count:
        notes.append(f"keys left out because they cannot be file names: {best.left_out_count}")
    return DatasetStatus(
        observed_generation=metadata["generation"],
        conditions=[_ready(state.resource, now, None, note="; ".join(notes))],
        phase="Ready" if best.sealed else "Scanning",
        files=best.files,
        total_bytes=best.total_bytes,
        size=format_size(best.total_bytes),
        cached_bytes=best.cached_bytes,
        cached=f"{100 * best.cached_bytes // max(best.total_bytes, 1)}%",
    )


def _awaited(state: DatasetState, workers: Workers) -> Problem:
    if workers.answers:
        return Problem(reason="Connecting", message="waiting for the source to answer")
    message = f"no worker answers: see `kubectl get cacheruntime {state.runtime}`"
    return Problem(reason="NoWorker", message=message)


def _ready(resource: Manifest, now: str, problem: Problem | None, note: str = "") -> Condition:
    condition = Condition(
        type="Ready",
        status="False" if problem else "True",
        reason=problem.reason if problem else "Serving",
        message=(problem.message if problem else note)[:MAX_MESSAGE],
        last_transition_time=now,
    )
    for previous in resource.get("status", {}).get("conditions", []):
        if (previous["type"], previous["status"]) == (condition.type, condition.status):
            return condition.model_copy(update={"last_transition_time": previous["lastTransitionTime"]})
    return condition
