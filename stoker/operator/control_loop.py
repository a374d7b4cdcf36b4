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
from stoker.operator.kube import ApiError, Kube, Ref
from stoker.operator.polling import poll_workers
from stoker.operator.reconcile import Declared, Reconciler
from stoker.operator.status import Workers, dataset_status, runtime_status
from stoker.protocol.config import RUNTIME_LABEL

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
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        workers: dict[str, Workers] = {}
        for name, runtime in declared.runtimes.items():
            wanted = sum(each["status"]["desiredNumberScheduled"] for each in _of_runtime(daemon_sets, name))
            workers[name] = Workers(wanted, await poll_workers(self._session, _of_runtime(pods, name), runtime.token))
            await self._publish(runtime.resource, runtime_status(runtime, workers[name], now))
        for dataset in declared.datasets:
            its_workers = workers.get(dataset.runtime, Workers(0, {}))
            await self._publish(dataset.resource, dataset_status(dataset, its_workers, now))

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
