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
        ("dots", {"path": "/a/../b"}, "without '.' or '..'"),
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


def with_paths(*paths):
    return manifests.dataset("merged", sources=[{"uri": "s3://bucket", "path": path} for path in paths])


@pytest.mark.parametrize("paths", [("/", "/a"), ("a/", " /a"), ("/b", "/a///b", "/a/b/c")])
def test_overlapping_sources_are_refused_when_applied(team, paths):
    with pytest.raises(CommandFailed, match="overlap"):
        team.apply(with_paths(*paths), dry_run=True)


def test_input_as_people_type_it_is_accepted(team):
    policies = manifests.dataset("typed", refresh=" 1h 30m", cache={"ttl": "7d", "quota": "10 GB"})
    job = manifests.preload_job(bandwidth="1GB/s", schedule="@daily")
    accepted = team.apply(with_paths("/a", "ab/", *(f"/c/{n}" for n in range(14))), policies, job, dry_run=True)
    assert len(accepted["items"]) == 3


@pytest.mark.parametrize(
    ("make", "spec", "message"),
    [
        (manifests.dataset, {"refresh": "500ms"}, "at least 1s"),
        (manifests.dataset, {"refresh": "10"}, "with its unit"),
        (manifests.dataset, {"cache": {"ttl": "59s"}}, "at least 1m"),
        (manifests.preload_job, {"schedule": "nightly"}, "five cron fields"),
        (manifests.preload_job, {"schedule": "@daily", "ttlSecondsAfterFinished": 5}, "never finishes"),
        (manifests.preload_job, {"bandwidth": "fast"}, "bytes per second"),
        (manifests.preload_job, {"metadataOnly": True, "placement": "EveryNode"}, "loads no data"),
    ],
)
def test_a_mistaken_policy_is_refused_when_applied(team, make, spec, message):
    with pytest.raises(CommandFailed, match=message):
        team.apply(make("mistaken", **spec), dry_run=True)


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
