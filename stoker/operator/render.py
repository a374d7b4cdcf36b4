"""Pure functions from a CacheRuntime or a Dataset to the objects it needs in Stoker's namespace.

The runtime owns them all, as an owner cannot be in another namespace. So Kubernetes collects them when the runtime
goes, and the operator removes a Dataset's Secret when it finds no Dataset for it.
"""

import base64
import hashlib
from pathlib import PurePosixPath

import msgspec

from stoker.api.cache_runtime import CacheRuntimeSpec
from stoker.api.dataset import DatasetSpec
from stoker.api.errors import BadInput
from stoker.api.names import API_VERSION, RUN_DIR, WORKER_SOCKET
from stoker.api.quantities import format_size
from stoker.api.resource import Manifest
from stoker.api.source_config import SourceConfig
from stoker.operator.installation import Installation
from stoker.protocol.config import (
    DATASET_KEY,
    HTTP_PORT,
    MIN_TIER_SIZE,
    RUNTIME_KEY,
    RUNTIME_LABEL,
    DatasetConfig,
    RuntimeConfig,
    TierConfig,
)
from stoker.protocol.status import HEALTH_ROUTE

_LABELS = {"app.kubernetes.io/name": "stoker", "app.kubernetes.io/component": "worker"}
SELECTOR = ",".join([*(f"{key}={value}" for key, value in _LABELS.items()), RUNTIME_LABEL])
"""Finds all that is rendered here, and the workers' pods."""

# No Dataset may use a node's identity, so the SDKs have no reason to look for one.
_NO_NODE_IDENTITY = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}


def worker_name(runtime: Manifest) -> str:
    """The name of a runtime's DaemonSet, and of its Secret."""
    return f"stoker-worker-{runtime['metadata']['name']}"


def dataset_secret_name(runtime: Manifest, dataset: Manifest) -> str:
    return f"stoker-dataset-{runtime['metadata']['name']}-{dataset['metadata']['uid']}"


def source_generation(spec: DatasetSpec) -> str:
    """Changes when the Dataset points at other data, and not with its credentials or policies."""
    places = [(source.uri.rstrip("/"), (source.endpoint or "").rstrip("/")) for source in spec.sources]
    return hashlib.sha256(msgspec.json.encode(places)).hexdigest()[:16]


def runtime_secret(installation: Installation, runtime: Manifest, spec: CacheRuntimeSpec, token: str) -> Manifest:
    config = RuntimeConfig(tiers=_tiers(runtime, spec), token=token)
    return _secret(_metadata(installation, runtime, worker_name(runtime)), RUNTIME_KEY, config)


def dataset_secret(
    installation: Installation,
    runtime: Manifest,
    dataset: Manifest,
    spec: DatasetSpec,
    credentials: list[dict[str, str]],
) -> Manifest:
    """`credentials` has an entry for each source."""
    config = DatasetConfig(
        name="{namespace}/{name}".format_map(dataset["metadata"]),
        uid=dataset["metadata"]["uid"],
        sources=tuple(
            SourceConfig(uri=source.uri, endpoint=source.endpoint, credentials=values, trusted=False)
            for source, values in zip(spec.sources, credentials, strict=True)
        ),
        generation=source_generation(spec),
        preload=spec.preload,
    )
    return _secret(_metadata(installation, runtime, dataset_secret_name(runtime, dataset)), DATASET_KEY, config)


def worker_daemon_set(installation: Installation, runtime: Manifest, spec: CacheRuntimeSpec) -> Manifest:
    name = runtime["metadata"]["name"]
    metadata = _metadata(installation, runtime, worker_name(runtime))
    run_dir = RUN_DIR / name
    node_paths = {"run": str(run_dir)} | {f"tier-{n}": tier.path for n, tier in enumerate(_tiers(runtime, spec))}
    health = {"httpGet": {"path": HEALTH_ROUTE, "port": "http"}, "timeoutSeconds": 5}
    # Root without capabilities, because kubelet makes host folders that only root can write.
    container = installation.container("worker", user=0) | {
        "command": ["python", "-m", "stoker.cache_worker"],
        "args": [
            *("--socket", str(run_dir / WORKER_SOCKET)),
            *("--port", str(HTTP_PORT)),
            *("--namespace", installation.namespace),
            *("--runtime", name),
            *("--saved-config", str(run_dir / "config.json")),
        ],
        "env": [{"name": key, "value": value} for key, value in _NO_NODE_IDENTITY.items()],
        "ports": [{"name": "http", "containerPort": HTTP_PORT, "protocol": "TCP"}],
        "startupProbe": health | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": health | {"periodSeconds": 10, "failureThreshold": 6},
        "resources": spec.resources.manifest() if spec.resources else {},
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in (node_paths | {"tmp": "/tmp"}).items()],
    }
    volumes = [{"name": key, "hostPath": {"path": at, "type": "DirectoryOrCreate"}} for key, at in node_paths.items()]
    pod = {
        "serviceAccountName": installation.worker_service_account,
        "imagePullSecrets": installation.image_pull_secrets,
        "enableServiceLinks": False,
        "priorityClassName": "system-node-critical",
        "nodeSelector": spec.node_selector,
        "tolerations": [toleration.manifest() for toleration in spec.tolerations],
        "containers": [container],
        "volumes": [*volumes, {"name": "tmp", "emptyDir": {}}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": metadata,
        "spec": {
            "selector": {"matchLabels": metadata["labels"]},
            # A worker locks its cache directory, so the old one must go first.
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": "10%"}},
            "template": {"metadata": {"labels": metadata["labels"]}, "spec": pod},
        },
    }


def _tiers(runtime: Manifest, spec: CacheRuntimeSpec) -> tuple[TierConfig, ...]:
    if any(tier.size < MIN_TIER_SIZE for tier in spec.tiers):
        raise BadInput(f"a tier's size must be at least {format_size(MIN_TIER_SIZE)}: write it with a unit, like 500Gi")
    name = runtime["metadata"]["name"]
    return tuple(
        TierConfig(path=str(PurePosixPath("/", tier.path.lstrip("/"), name)), size=tier.size) for tier in spec.tiers
    )


def _metadata(installation: Installation, runtime: Manifest, name: str) -> Manifest:
    owner = {key: runtime["metadata"][key] for key in ("name", "uid")}
    return {
        "name": name,
        "namespace": installation.namespace,
        "labels": _LABELS | {RUNTIME_LABEL: owner["name"]},
        "ownerReferences": [{"apiVersion": API_VERSION, "kind": runtime["kind"], "controller": True, **owner}],
    }


def _secret(metadata: Manifest, key: str, config: msgspec.Struct) -> Manifest:
    value = base64.b64encode(msgspec.json.encode(config, order="deterministic")).decode()
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {key: value}}
