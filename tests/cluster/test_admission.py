"""What is refused, and in which words."""

import pytest

from tests.cluster import manifests
from tests.cluster.kubectl import CommandFailed, eventually, mounts_of


def test_a_pod_without_the_annotation_is_left_alone(team):
    pod = team.apply(manifests.pod("plain", datasets=None), dry_run=True)
    assert "initContainers" not in pod["spec"]


def test_a_copy_of_an_injected_pod_gets_no_second_sidecar(team):
    first = team.apply(manifests.pod("first"), dry_run=True)
    second = team.apply(manifests.pod("second") | {"spec": first["spec"]}, dry_run=True)
    assert [container["name"] for container in first["spec"]["initContainers"]] == ["stoker"]
    assert second["spec"] == first["spec"]


def test_a_mistyped_annotation_is_refused_with_what_to_write(team):
    with pytest.raises(CommandFailed, match=r"stoker\.dev/datasets: 'imagenet=/data' is not NAME:/PATH"):
        team.apply(manifests.pod("typo", "imagenet=/data"))


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("local", {"uri": "file:///data"}, "write it like s3://bucket/prefix"),
        ("bare", {"uri": "ml-data/imagenet"}, "write it like s3://bucket/prefix"),
        ("port", {"endpoint": "minio:9000"}, "write it like https://host:port"),
        ("image.net", {}, "no dots"),
    ],
)
def test_a_mistaken_dataset_is_refused_when_applied(team, name, source, message):
    with pytest.raises(CommandFailed, match=message):
        team.apply(manifests.dataset(name, source))


@pytest.mark.parametrize(
    ("tier", "message"), [({"size": "ten gigs"}, "write a size like 500Gi"), ({"path": "nvme"}, "an absolute path")]
)
def test_a_mistaken_runtime_is_refused_when_applied(team, tier, message):
    (runtime,) = manifests.example("cache-runtime.yaml")
    runtime["spec"]["tiers"][0].update(tier)
    with pytest.raises(CommandFailed, match=message):
        team.apply(runtime, dry_run=True)


def test_a_pod_cannot_mount_the_dataset_of_another_namespace(team, namespace):
    with pytest.raises(CommandFailed, match="a Dataset in the pod's namespace"):
        namespace.apply(manifests.pod("by-path", f"{team.name}/imagenet:/data"))

    attributes = {"dataset": "imagenet", "role": "control", "csi.storage.k8s.io/pod.namespace": team.name}
    volume = {"name": "theirs", "csi": {"driver": "csi.stoker.dev", "volumeAttributes": attributes}}
    by_attribute = manifests.pod("by-attribute", datasets=None, volumes=[volume])
    by_attribute["spec"]["containers"][0]["volumeMounts"] = [{"name": "theirs", "mountPath": "/data"}]
    namespace.apply(manifests.pod("by-name"), by_attribute)

    def both_wait_for_a_dataset_of_their_own():
        for name in ("by-name", "by-attribute"):
            assert f"cannot serve Dataset {namespace.name}/imagenet" in namespace.events(name)

    eventually(both_wait_for_a_dataset_of_their_own)
    for pod in namespace.get("pods")["items"]:
        assert pod["status"]["phase"] == "Pending"
        assert mounts_of(pod) == []
