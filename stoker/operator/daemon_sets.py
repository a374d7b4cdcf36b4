"""Pure functions from a CacheRuntime to its DaemonSets: one of owners, and one of clients."""

from collections.abc import Sequence

from stoker.api.cache_runtime import CacheRuntimeSpec, Toleration
from stoker.api.errors import BadInput
from stoker.api.names import RUN_DIR, SAVED_CONFIG, WORKER_SOCKET
from stoker.api.quantities import parse_size
from stoker.api.resource import Manifest
from stoker.operator import render
from stoker.operator.installation import Installation
from stoker.protocol.config import CLIENT_LABEL, HTTP_PORT, PEER_PORT, TierConfig
from stoker.protocol.status import HEALTH_ROUTE

# No Dataset may use a node's identity, so the SDKs have no reason to look for one.
_NO_NODE_IDENTITY = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
_FROM_POD = {"NODE_NAME": "spec.nodeName", "POD_IP": "status.podIP"}


def owners(installation: Installation, runtime: Manifest, spec: CacheRuntimeSpec) -> Manifest:
    tiers = render.tiers(runtime, spec)
    memory = sum(tier.size for tier in tiers if tier.medium == "Memory")
    pod = _pod(installation, runtime, tiers, _resources(spec, memory)) | _placed(spec.node_selector, spec.tolerations)
    return _daemon_set(render.child_metadata(installation, runtime, render.worker_name(runtime)), pod)


def clients(installation: Installation, runtime: Manifest, spec: CacheRuntimeSpec) -> Manifest | None:
    scratch = render.scratch(runtime, spec)
    if not spec.clients or not scratch:
        return None
    metadata = render.child_metadata(installation, runtime, render.client_name(runtime))
    owner_labels = metadata["labels"]
    # Another component, or the owners' selector would match these pods too.
    metadata["labels"] = owner_labels | {render.COMPONENT_LABEL: "client", CLIENT_LABEL: "true"}
    lacks_an_owner_label = [
        {"matchExpressions": [{"key": key, "operator": "NotIn", "values": [value]}]}
        for key, value in sorted(spec.node_selector.items())
    ]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": lacks_an_owner_label}},
        # When a node changes sides, the old worker must have left the socket before the new one starts.
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {"labelSelector": {"matchLabels": owner_labels}, "topologyKey": "kubernetes.io/hostname"}
            ]
        },
    }
    pod = _pod(installation, runtime, [scratch], _resources(spec, 0), "--client")
    pod |= _placed(spec.clients.node_selector, spec.clients.tolerations)
    return _daemon_set(metadata, pod | {"affinity": affinity})


def _resources(spec: CacheRuntimeSpec, memory: int) -> Manifest:
    """What a worker writes to tmpfs is charged to it."""
    resources = spec.resources.manifest() if spec.resources else {}
    if not memory:
        return resources
    # With a limit alone, Kubernetes requests as much.
    for kind in [kind for kind, amounts in resources.items() if "memory" in amounts] or ["requests"]:
        amounts = resources.setdefault(kind, {})
        try:
            amounts["memory"] = str(parse_size(amounts.get("memory", 0)) + memory)
        except BadInput as error:
            raise BadInput(f"resources.{kind}.memory: {error}") from None
    return resources


def _placed(node_selector: dict[str, str], tolerations: list[Toleration]) -> Manifest:
    return {"nodeSelector": node_selector, "tolerations": [toleration.manifest() for toleration in tolerations]}


def _pod(
    installation: Installation, runtime: Manifest, tiers: Sequence[TierConfig], resources: Manifest, *flags: str
) -> Manifest:
    name = runtime["metadata"]["name"]
    run_dir = RUN_DIR / name
    node_paths = {"run": str(run_dir)} | {f"tier-{n}": tier.path for n, tier in enumerate(tiers)}
    health = {"httpGet": {"path": HEALTH_ROUTE, "port": "http"}, "timeoutSeconds": 5}
    # Root without capabilities, because kubelet makes host folders that only root can write.
    container = installation.container("worker", user=0) | {
        "command": ["python", "-m", "stoker.cache_worker"],
        "args": [
            *("--socket", str(run_dir / WORKER_SOCKET)),
            *("--port", str(HTTP_PORT)),
            *("--namespace", installation.namespace),
            *("--runtime", name),
            *("--saved-config", str(run_dir / SAVED_CONFIG)),
            *("--node", "$(NODE_NAME)"),
            *("--pod-ip", "$(POD_IP)"),
            *flags,
        ],
        "env": [
            *({"name": key, "value": value} for key, value in _NO_NODE_IDENTITY.items()),
            *({"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in _FROM_POD.items()),
        ],
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT, "protocol": "TCP"},
            {"name": "peers", "containerPort": PEER_PORT, "protocol": "TCP"},
        ],
        "startupProbe": health | {"periodSeconds": 1, "failureThreshold": 300},
        "livenessProbe": health | {"periodSeconds": 10, "failureThreshold": 6},
        "resources": resources,
        "volumeMounts": [{"name": key, "mountPath": path} for key, path in (node_paths | {"tmp": "/tmp"}).items()],
    }
    volumes = [{"name": key, "hostPath": {"path": at, "type": "DirectoryOrCreate"}} for key, at in node_paths.items()]
    return {
        "serviceAccountName": installation.worker_service_account,
        "imagePullSecrets": installation.image_pull_secrets,
        "enableServiceLinks": False,
        "priorityClassName": "system-node-critical",
        "containers": [container],
        "volumes": [*volumes, {"name": "tmp", "emptyDir": {}}],
    }


def _daemon_set(metadata: Manifest, pod: Manifest) -> Manifest:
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
