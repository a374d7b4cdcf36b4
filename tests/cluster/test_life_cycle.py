"""Datasets, runtimes and the release, from creation to deletion."""

import json

from tests.cluster import manifests
from tests.cluster.kubectl import STOKER, eventually, install_chart, mounts_of, on_node


def secret_names():
    return STOKER.kubectl("get", "secrets", "-o", "name")


def test_failures_show_their_cause_and_clear_when_it_is_mended(namespace):
    namespace.apply(
        manifests.secret(),
        manifests.secret("wrong", AWS_SECRET_ACCESS_KEY="not-the-key"),
        manifests.dataset("bad-keys", {"secretRef": {"name": "wrong"}}),
        manifests.dataset("no-secret", {"secretRef": {"name": "later"}}),
        manifests.dataset("no-bucket", {"uri": "s3://no-such-bucket/data"}),
        manifests.dataset("no-runtime", runtimes=["absent"]),
    )
    assert namespace.await_reason("dataset", "bad-keys", "AccessDenied")
    assert "'later'" in namespace.await_reason("dataset", "no-secret", "SecretNotFound")
    assert "no-such-bucket" in namespace.await_reason("dataset", "no-bucket", "NotFound")
    assert "'absent'" in namespace.await_reason("dataset", "no-runtime", "RuntimeNotFound")
    table = namespace.kubectl("get", "datasets", "--no-headers")
    assert [row.split()[1] for row in table.splitlines()] == ["Failed"] * 4
    assert "there is no Secret 'later'" in table
    assert "not-the-key" not in json.dumps(namespace.get("datasets"))

    namespace.apply(manifests.secret("wrong"), manifests.secret("later"))
    for name in ("bad-keys", "no-secret"):
        namespace.await_status("dataset", name, phase="Ready")


def test_deleting_a_dataset_empties_its_cache_also_while_the_operator_is_down(namespace):
    namespace.apply(manifests.secret(), manifests.dataset())
    uid = namespace.get("dataset", "imagenet")["metadata"]["uid"]
    node = namespace.start(manifests.pod("reader"))["spec"]["nodeName"]
    namespace.exec("reader", "cksum", "/data/model.bin")
    cached_files = f"find /var/lib/stoker/default -path '*{uid}*' -type f -size +0"
    assert on_node(node, cached_files)
    assert uid in secret_names()
    namespace.kubectl("delete", "pod", "reader")

    STOKER.kubectl("scale", "deployment/stoker-operator", "--replicas=0")
    try:
        STOKER.kubectl("wait", "--for=delete", "pods", "-l", "app.kubernetes.io/component=operator")
        namespace.kubectl("delete", "dataset", "imagenet")
    finally:
        STOKER.kubectl("scale", "deployment/stoker-operator", "--replicas=1")

    def nothing_is_left():
        assert uid not in secret_names()
        assert on_node(node, cached_files) == ""

    eventually(nothing_is_left)


def test_the_example_runtime_serves_on_the_gpu_node_and_goes_with_its_children(namespace, objects):
    (runtime,) = manifests.example("cache-runtime.yaml")
    # A test node has no /mnt/nvme, and only its /var/lib is a disk.
    runtime["spec"]["tiers"][0].update(path="/var/lib/nvme/stoker/", size="1GB")
    namespace.apply(runtime, manifests.secret(), manifests.dataset(runtimes=["nvme"]))
    try:
        namespace.await_status("cacheruntime", "nvme", workers=1, readyWorkers=1, capacity="953.7Mi")
        pod = namespace.start(manifests.pod("reader", nodeSelector=runtime["spec"]["nodeSelector"]))
        assert namespace.exec("reader", "cat", "/data/with space.txt") == "text"
        assert any("/nvme/stoker/nvme/" in line for line in mounts_of(pod))
        namespace.kubectl("delete", "pod", "reader")
    finally:
        namespace.kubectl("delete", "cacheruntime", "nvme")

    def children_are_gone():
        assert STOKER.get("secrets,daemonsets", "-l", "stoker.dev/runtime=nvme")["items"] == []

    eventually(children_are_gone)
    namespace.await_reason("dataset", "imagenet", "RuntimeNotFound")


def test_an_upgrade_keeps_the_certificate_the_token_and_the_workers(team):
    def lasting():
        secrets = STOKER.get("secrets", "stoker-webhook-tls", "stoker-worker-default")["items"]
        workers = STOKER.get("pods", "-l", "stoker.dev/runtime=default")["items"]
        return [secret["data"] for secret in secrets], {worker["metadata"]["uid"] for worker in workers}

    before = lasting()
    install_chart()
    assert lasting() == before
    assert team.apply(manifests.pod("after-upgrade"), dry_run=True)["spec"]["initContainers"]
