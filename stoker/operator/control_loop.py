"""The operator's one loop: reconcile when woken or due, then measure and report."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from stoker.api.resource import Manifest, Status
from stoker.operator import render
from stoker.operator.installation import Installation
from stoker.operator.job_status import has_expired, job_status
from stoker.operator.jobs import JobState
from stoker.operator.kube import ApiError, Kube, Ref
from stoker.operator.polling import poll_workers
from stoker.operator.reconcile import Declared, Reconciler
from stoker.operator.schedule import stamp
from stoker.operator.status import Workers, dataset_status, lost_snapshot_events, runtime_status
from stoker.protocol.config import RUNTIME_LABEL
from stoker.protocol.status import DatasetStatus, Problem

log = logging.getLogger(__name__)

RESYNC_SECONDS = 10.0
"""Bounds how long a changed Secret or an edited child goes unnoticed: neither is watched."""
POLL_SECONDS = 2.0
EAGER_POLL_SECONDS = 0.5
EAGER_FOR_SECONDS = 5.0
"""After a change someone is probably waiting, so workers are polled faster for this long."""


class ControlLoop:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession, installation: Installation) -> None:
        self._kube = kube
        self._session = session
        self._namespace = installation.namespace
        self._reconciler = Reconciler(kube, installation)
        self._woken = asyncio.Event()
        self._eager_until = 0.0
        self.last_turn = time.monotonic()

    def wake(self) -> None:
        self._eager_until = time.monotonic() + EAGER_FOR_SECONDS
        self._woken.set()

    async def run(self) -> None:
        declared, due = None, 0.0
        while True:
            self.last_turn = now = time.monotonic()
            try:
                if declared is None or self._woken.is_set() or now >= due:
                    self._woken.clear()
                    declared, due = await self._reconciler.reconcile(), now + RESYNC_SECONDS
                await self.report(declared)
            except (ApiError, aiohttp.ClientError, TimeoutError) as error:
                log.warning("A request to the API server failed: %s", str(error) or "it timed out")
                declared = None
            except Exception:
                log.exception("A pass failed")
                declared = None
            with suppress(TimeoutError):
                async with asyncio.timeout(EAGER_POLL_SECONDS if now < self._eager_until else POLL_SECONDS):
                    await self._woken.wait()

    async def report(self, declared: Declared) -> None:
        pods = await self._kube.list(Ref("Pod", self._namespace), render.SELECTOR)
        daemon_sets = await self._kube.list(Ref("DaemonSet", self._namespace), render.SELECTOR)
        now = stamp(datetime.now(UTC))
        workers: dict[str, Workers] = {}
        for name, runtime in declared.runtimes.items():
            wanted = sum(each["status"]["desiredNumberScheduled"] for each in _of_runtime(daemon_sets, name))
            workers[name] = Workers(
                wanted, await poll_workers(self._session, _of_runtime(pods, name), runtime.keys.token)
            )
            await self._publish(runtime.resource, runtime_status(runtime, workers[name], now))
        found: dict[tuple[str, str], tuple[dict[str, DatasetStatus], Problem | None]] = {}
        for dataset in declared.datasets:
            its_workers, ref = workers.get(dataset.runtime, Workers(0, {})), Ref.of(dataset.resource)
            status = dataset_status(dataset, its_workers, now)
            for event in lost_snapshot_events(dataset.resource, status, now):
                await self._announce(event)
            await self._publish(dataset.resource, status)
            (ready,) = status.conditions
            obstacle = Problem(reason="DatasetNotReady", message=f"Dataset {ref.name}: {ready.message}")
            found[ref.namespace, ref.name] = its_workers.reports(dataset), None if ready.status == "True" else obstacle
        for job in declared.jobs:
            namespace, name = job.dataset
            absent = Problem(
                reason="DatasetNotFound", message=f"there is no Dataset {name!r} in namespace {namespace!r}"
            )
            await self._advance(job, *found.get(job.dataset, ({}, absent)))

    async def _advance(self, job: JobState, reports: dict[str, DatasetStatus], obstacle: Problem | None) -> None:
        now, told = datetime.now(UTC), job.config
        if has_expired(job, now):
            try:
                await self._kube.delete(Ref.of(job.resource), job.resource["metadata"]["uid"])
            except ApiError as error:
                log.warning("%s could not be deleted: %s", Ref.of(job.resource).path, error)
            return
        await self._publish(job.resource, job_status(job, reports, obstacle, now))
        if job.config != told:
            self.wake()

    async def _announce(self, event: Manifest) -> None:
        try:
            await self._kube.create(event)
        except ApiError as error:
            log.warning("An event was refused: %s", error)

    async def _publish(self, resource: Manifest, status: Status) -> None:
        manifest = status.manifest()
        if resource.get("status") == manifest:
            return
        try:
            await self._kube.apply_status(resource, manifest)
            resource["status"] = manifest
        except ApiError as error:
            log.warning("The status of %s was refused: %s", Ref.of(resource).path, error)


def _of_runtime(objects: list[Manifest], runtime: str) -> list[Manifest]:
    return [each for each in objects if each["metadata"]["labels"][RUNTIME_LABEL] == runtime]
