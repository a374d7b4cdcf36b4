"""A pure function from an annotated pod to the same pod with its Datasets mounted."""

import copy
from pathlib import PurePosixPath

from stoker.api.annotation import DatasetMount, parse_mounts
from stoker.api.errors import BadInput
from stoker.api.names import (
    CSI_DRIVER,
    DATASET_ATTRIBUTE,
    DATASETS_ANNOTATION,
    ROLE_ATTRIBUTE,
    SNAPSHOT_ATTRIBUTE,
    VolumeRole,
)
from stoker.api.resource import Manifest
from stoker.operator.installation import Installation

SIDECAR = "stoker"
SIDECAR_USER = 65532
_CONTROL_ROOT = PurePosixPath("/stoker")
_SIDECAR_COMMAND = ("python", "-m", "stoker.fuse_sidecar")


def inject(pod: Manifest, installation: Installation) -> Manifest:
    """The pod's new spec. Injecting twice changes nothing, except that containers added meanwhile get the mounts."""
    mounts = parse_mounts(pod["metadata"]["annotations"][DATASETS_ANNOTATION])
    views = list(dict.fromkeys(mount.view for mount in mounts))
    spec: Manifest = copy.deepcopy(pod["spec"])

    earlier = {volume["name"] for volume in spec.get("volumes", []) if _is_injected(volume)}
    volumes = [_volume(role, index, view) for index, view in enumerate(views) for role in VolumeRole]
    for volume in spec.get("volumes", []):
        if volume["name"] not in earlier and any(volume["name"] == ours["name"] for ours in volumes):
            raise BadInput(f"the pod has a volume named {volume['name']!r}, which Stoker needs: rename it")
    spec["volumes"] = _replaced(spec.get("volumes", []), earlier, volumes)

    init_containers = spec.get("initContainers", [])
    # An earlier sidecar may have gained settings from other admission steps, and keeps them.
    sidecar = next((each for each in init_containers if each["name"] == SIDECAR and earlier), None)
    others = [each for each in init_containers if each is not sidecar]
    for container in [*others, *spec.get("containers", [])]:
        if container["name"] == SIDECAR:
            raise BadInput(f"the pod has a container named {SIDECAR!r}, which Stoker needs: rename it")
        _check_free(container, mounts, earlier)
        added = [_mount(VolumeRole.DATA, views.index(mount.view), mount.path) for mount in mounts]
        container["volumeMounts"] = _replaced(container.get("volumeMounts", []), earlier, added)

    # It goes first: any container that has the mounts would hang on them until it serves.
    spec["initContainers"] = [_serving(sidecar or _new_sidecar(installation), views, earlier), *others]
    return spec


def _new_sidecar(installation: Installation) -> Manifest:
    container = installation.container(SIDECAR, user=SIDECAR_USER)
    return container | {"restartPolicy": "Always", "resources": installation.sidecar_resources}


def _serving(sidecar: Manifest, views: list[str], earlier: set[str]) -> Manifest:
    added = [_mount(VolumeRole.CONTROL, index, _CONTROL_ROOT / view) for index, view in enumerate(views)]
    control_dirs = [mount["mountPath"] for mount in added]
    return sidecar | {
        "command": [*_SIDECAR_COMMAND, "supervise", *control_dirs],
        # kubelet starts the next container when the hook returns. A startup probe would wait for its next period.
        "lifecycle": {"postStart": {"exec": {"command": [*_SIDECAR_COMMAND, "wait", *control_dirs]}}},
        "volumeMounts": _replaced(sidecar.get("volumeMounts", []), earlier, added),
    }


def _check_free(container: Manifest, mounts: list[DatasetMount], earlier: set[str]) -> None:
    for other in container.get("volumeMounts", []):
        for mount in mounts:
            if other["name"] not in earlier and PurePosixPath("/", other["mountPath"]) == mount.path:
                raise BadInput(
                    f"container {container['name']!r} already mounts volume {other['name']!r} at {mount.path}: "
                    f"give {mount.dataset} another path"
                )


def _replaced(items: list[Manifest], earlier: set[str], added: list[Manifest]) -> list[Manifest]:
    """`items` with what an earlier injection added exchanged for `added`; in the same order if that is the same."""
    if [item for item in items if item["name"] in earlier] == added:
        return items
    return [*(item for item in items if item["name"] not in earlier), *added]


def _is_injected(volume: Manifest) -> bool:
    return (volume.get("csi") or {}).get("driver") == CSI_DRIVER and volume["name"].startswith("stoker-")


def _volume_name(role: VolumeRole, index: int) -> str:
    return f"stoker-{role}-{index}"


def _volume(role: VolumeRole, index: int, view: str) -> Manifest:
    dataset, _, snapshot = view.partition("@")
    attributes = {DATASET_ATTRIBUTE: dataset, ROLE_ATTRIBUTE: role.value}
    if snapshot:
        attributes[SNAPSHOT_ATTRIBUTE] = snapshot
    csi = {"driver": CSI_DRIVER, "readOnly": True, "volumeAttributes": attributes}
    return {"name": _volume_name(role, index), "csi": csi}


def _mount(role: VolumeRole, index: int, path: PurePosixPath) -> Manifest:
    return {"name": _volume_name(role, index), "mountPath": str(path), "readOnly": True}
