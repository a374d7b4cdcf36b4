"""One pass from all CacheRuntimes, Datasets and PreloadJobs to the workers and their configuration.

Each pass starts from fresh lists, so it needs no finalizers and cannot miss a deletion, even one made while the
operator was down.
"""

import base64
import logging
import secrets
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from stoker.api.cache_runtime import CACHE_RUNTIME, CacheRuntimeSpec
from stoker.api.dataset import DATASET, DatasetSpec, Source
from stoker.api.errors import BadInput
from stoker.api.preload_job import PRELOAD_JOB
from stoker.api.quantities import KIB, format_size
from stoker.api.resource import Manifest
from stoker.operator import daemon_sets, render
from stoker.operator.children import Children
from stoker.operator.installation import Installation
from stoker.operator.jobs import JobState, admit, job_on_create, read_job
from stoker.operator.kube import ApiError, Kube, Missing, Ref
from stoker.protocol.config import DATASET_KEY, RUNTIME_KEY, DatasetConfig, JobConfig, RuntimeConfig
from stoker.protocol.status import Problem

log = logging.getLogger(__name__)

MAX_CREDENTIALS = 64 * KIB

T = TypeVar("T")


@dataclass
class RuntimeState:
    resource: Manifest
    keys: render.Keys
    problem: Problem | None = None


@dataclass
class DatasetState:
    resource: Manifest
    runtime: str = ""
    generation: str = ""
    problem: Problem | None = None
    preload_job: str | None = None
    """The one that `preload: OnCreate` has just made."""


@dataclass
class Declared:
    """What a pass found, and what it could not carry out."""

    runtimes: dict[str, RuntimeState]
    datasets: list[DatasetState]
    jobs: list[JobState] = field(default_factory=list)


class Reconciler:
    def __init__(self, kube: Kube, installation: Installation) -> None:
        self._kube = kube
        self._installation = installation
        self._children = Children(kube, installation.namespace)
        self._credentials: dict[Ref, dict[str, str]] = {}

    async def reconcile(self) -> Declared:
        self._credentials = {}
        await self._children.load()
        runtimes = {
            each["metadata"]["name"]: RuntimeState(each, self._keys(each))
            for each in await self._all(CACHE_RUNTIME.kind)
        }
        jobs = [read_job(each) for each in await self._all(PRELOAD_JOB.kind)]
        jobs_of = defaultdict(list)
        for job in jobs:
            jobs_of[job.dataset].append(job)
        datasets = [
            await self._dataset(each, runtimes, admit(jobs_of[each["metadata"]["namespace"], each["metadata"]["name"]]))
            for each in await self._all(DATASET.kind)
        ]
        # A worker empties the cache of a Dataset that is missing from its configuration, so a new one starts last.
        for runtime in runtimes.values():
            await self._start_workers(runtime)
        await self._children.prune()
        return Declared(runtimes, datasets, jobs)

    async def _all(self, kind: str) -> list[Manifest]:
        return [each for each in await self._kube.list(Ref(kind)) if "deletionTimestamp" not in each["metadata"]]

    def _keys(self, runtime: Manifest) -> render.Keys:
        last = _stored(self._children.keep("Secret", render.worker_name(runtime)), RUNTIME_KEY, RuntimeConfig)
        token, secret = (last.token, last.secret) if last else ("", "")
        return render.Keys(token or secrets.token_urlsafe(32), secret or secrets.token_urlsafe(32))

    async def _start_workers(self, state: RuntimeState) -> None:
        runtime = state.resource
        try:
            spec = CacheRuntimeSpec.parse(runtime["spec"])
            await self._children.ensure(daemon_sets.owners(self._installation, runtime, spec))
            await self._children.ensure(render.runtime_secret(self._installation, runtime, spec, state.keys))
            if clients := daemon_sets.clients(self._installation, runtime, spec):
                await self._children.ensure(clients)
        except (BadInput, ApiError) as error:
            state.problem = _problem(error)
            # A mistaken edit leaves the workers running as they were.
            for name in (render.worker_name(runtime), render.client_name(runtime)):
                self._children.keep("DaemonSet", name)

    async def _dataset(
        self, dataset: Manifest, runtimes: dict[str, RuntimeState], jobs: tuple[JobConfig, ...]
    ) -> DatasetState:
        state = DatasetState(dataset, runtime=dataset["spec"]["runtimes"][0])
        if state.runtime not in runtimes:
            message = f"there is no CacheRuntime {state.runtime!r}: `kubectl get cacheruntimes` lists them"
            state.problem = Problem(reason="RuntimeNotFound", message=message)
            return state
        runtime = runtimes[state.runtime].resource
        # The last good configuration stays, or a Secret being replaced would cost the cache and the running jobs.
        kept = self._children.keep("Secret", render.dataset_secret_name(runtime, dataset))
        try:
            spec = DatasetSpec.parse(dataset["spec"])
            state.generation = render.source_generation(spec)
            credentials = [await self._read_secret(dataset["metadata"]["namespace"], each) for each in spec.sources]
            config = render.dataset_config(dataset, spec, credentials, jobs)
            await self._children.ensure(render.dataset_secret(self._installation, runtime, dataset, config))
        except (BadInput, ApiError, SecretNotFound) as error:
            state.problem = _problem(error)
            # Jobs must still stop when they are suspended or deleted.
            if (last := _stored(kept, DATASET_KEY, DatasetConfig)) and last.jobs != jobs:
                config = msgspec.structs.replace(last, jobs=jobs)
                with suppress(ApiError):
                    await self._children.ensure(render.dataset_secret(self._installation, runtime, dataset, config))
            return state
        if spec.preload == "OnCreate" and "preloadJob" not in dataset.get("status", {}):
            state.preload_job = await self._make_job(job_on_create(dataset))
        return state

    async def _make_job(self, job: Manifest) -> str | None:
        try:
            await self._kube.create(job)
        except ApiError as error:
            log.warning("%s was refused, and will be tried again: %s", Ref.of(job).path, error)
            return None
        return Ref.of(job).name

    async def _read_secret(self, namespace: str, source: Source) -> dict[str, str]:
        if source.secret_ref is None:
            return {}
        ref = Ref("Secret", namespace, source.secret_ref.name)
        if ref not in self._credentials:
            try:
                self._credentials[ref] = _text_values(await self._kube.get(ref))
            except Missing:
                raise SecretNotFound(f"there is no Secret {ref.name!r} in namespace {namespace!r}") from None
        return self._credentials[ref]


class SecretNotFound(Exception):
    pass


def _stored(secret: Manifest | None, key: str, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(base64.b64decode(secret["data"][key]), type=kind) if secret else None
    except (KeyError, msgspec.DecodeError):
        return None


def _problem(error: Exception) -> Problem:
    return Problem(reason=type(error).__name__, message=str(error))


def _text_values(secret: Manifest) -> dict[str, str]:
    name = secret["metadata"]["name"]
    values = {key: base64.b64decode(value) for key, value in secret.get("data", {}).items()}
    if sum(len(key) + len(value) for key, value in values.items()) > MAX_CREDENTIALS:
        raise BadInput(f"Secret {name!r} holds more than {format_size(MAX_CREDENTIALS)}")
    try:
        # `echo KEY | base64` and editors leave a line ending that is no part of the key.
        return {key: value.decode("utf-8-sig").strip() for key, value in values.items()}
    except UnicodeDecodeError:
        raise BadInput(f"Secret {name!r} holds a value that is not text: was it base64-encoded once?") from None
