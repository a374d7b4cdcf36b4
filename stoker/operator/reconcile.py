"""One pass from all CacheRuntimes and Datasets to the workers and their configuration.

Each pass starts from fresh lists, so it needs no finalizers and cannot miss a deletion, even one made while the
operator was down.
"""

import base64
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from stoker.api.cache_runtime import CACHE_RUNTIME, CacheRuntimeSpec
from stoker.api.dataset import DATASET, DatasetSpec, Source
from stoker.api.errors import BadInput
from stoker.api.quantities import KIB, format_size
from stoker.api.resource import Manifest
from stoker.operator import render
from stoker.operator.children import Children
from stoker.operator.installation import Installation
from stoker.operator.kube import ApiError, Kube, Missing, Ref
from stoker.protocol.config import RUNTIME_KEY, RuntimeConfig
from stoker.protocol.status import Problem

MAX_CREDENTIALS = 64 * KIB


@dataclass
class RuntimeState:
    resource: Manifest
    token: str = field(repr=False)
    problem: Problem | None = None


@dataclass
class DatasetState:
    resource: Manifest
    runtime: str = ""
    generation: str = ""
    problem: Problem | None = None


@dataclass
class Declared:
    """What a pass found, and what it could not carry out."""

    runtimes: dict[str, RuntimeState]
    datasets: list[DatasetState]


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
            each["metadata"]["name"]: RuntimeState(each, self._token(each))
            for each in await self._all(CACHE_RUNTIME.kind)
        }
        datasets = [await self._dataset(each, runtimes) for each in await self._all(DATASET.kind)]
        # A worker empties the cache of a Dataset that is missing from its configuration, so a new one starts last.
        for runtime in runtimes.values():
            await self._start_workers(runtime)
        await self._children.prune()
        return Declared(runtimes, datasets)

    async def _all(self, kind: str) -> list[Manifest]:
        return [each for each in await self._kube.list(Ref(kind)) if "deletionTimestamp" not in each["metadata"]]

    def _token(self, runtime: Manifest) -> str:
        if secret := self._children.keep("Secret", render.worker_name(runtime)):
            with suppress(KeyError, msgspec.DecodeError):
                config = msgspec.json.decode(base64.b64decode(secret["data"][RUNTIME_KEY]), type=RuntimeConfig)
                if config.token:
                    return config.token
        return secrets.token_urlsafe(32)

    async def _start_workers(self, state: RuntimeState) -> None:
        runtime = state.resource
        # A mistaken edit leaves the workers running as they were.
        self._children.keep("DaemonSet", render.worker_name(runtime))
        try:
            spec = CacheRuntimeSpec.parse(runtime["spec"])
            await self._children.ensure(render.worker_daemon_set(self._installation, runtime, spec))
            await self._children.ensure(render.runtime_secret(self._installation, runtime, spec, state.token))
        except (BadInput, ApiError) as error:
            state.problem = _problem(error)

    async def _dataset(self, dataset: Manifest, runtimes: dict[str, RuntimeState]) -> DatasetState:
        state = DatasetState(dataset, runtime=dataset["spec"]["runtimes"][0])
        if state.runtime not in runtimes:
            message = f"there is no CacheRuntime {state.runtime!r}: `kubectl get cacheruntimes` lists them"
            state.problem = Problem(reason="RuntimeNotFound", message=message)
            return state
        runtime = runtimes[state.runtime].resource
        # The last good configuration stays, or a Secret being replaced would cost the cache and the running jobs.
        self._children.keep("Secret", render.dataset_secret_name(runtime, dataset))
        try:
            spec = DatasetSpec.parse(dataset["spec"])
            state.generation = render.source_generation(spec)
            credentials = [await self._read_secret(dataset["metadata"]["namespace"], each) for each in spec.sources]
            await self._children.ensure(render.dataset_secret(self._installation, runtime, dataset, spec, credentials))
        except (BadInput, ApiError, SecretNotFound) as error:
            state.problem = _problem(error)
        return state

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
