"""Which version of a changing source a pod sees."""

import pytest

from tests.cluster import manifests
from tests.cluster.kubectl import eventually


@pytest.fixture
def add(namespace, upload):
    """Adds a file to a source of this test's own, which starts with `first`."""
    upload(namespace.name, {"first": b"1"})
    return lambda name: upload(namespace.name, {name: b"2"})


def declare(namespace, **spec):
    source = {"uri": f"s3://{manifests.BUCKET}/{namespace.name}"}
    namespace.apply(manifests.secret(), manifests.dataset(source=source, refresh="1s", **spec))
    return namespace.await_status("dataset", "imagenet", phase="Ready", files=1)["snapshot"]


def controller(api_version, kind, template, **spec):
    template = {"metadata": template["metadata"] | {"labels": {"app": "reader"}}, "spec": template["spec"]}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": "reader"},
        "spec": {"template": template, **spec},
    }


def running(namespace, count):
    def check():
        pods = namespace.get("pods", "-l", "app=reader", "--field-selector=status.phase=Running")["items"]
        assert len(pods) == count
        return [pod["metadata"]["name"] for pod in pods]

    return eventually(check)


def test_a_job_keeps_its_snapshot_across_a_refresh_and_any_pod_can_name_it(namespace, add):
    old = declare(namespace)
    template = manifests.pod("reader")
    apart = {"labelSelector": {"matchLabels": {"app": "reader"}}, "topologyKey": "kubernetes.io/hostname"}
    template["spec"]["affinity"] = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    namespace.apply(controller("batch/v1", "Job", template, parallelism=1, completions=2))
    running(namespace, 1)
    add("second")
    assert namespace.await_status("dataset", "imagenet", files=2)["snapshot"] != old

    namespace.kubectl("patch", "job", "reader", "--type=merge", "-p", '{"spec": {"parallelism": 2}}')
    namespace.apply(manifests.pod("typo", "imagenet@absent:/data"))
    namespace.start(manifests.pod("both", f"imagenet:/new, imagenet@{old}:/old"))
    for pod in running(namespace, 2):
        assert namespace.exec(pod, "ls", "/data").split() == ["first"]
    assert namespace.exec("both", "ls", "/new").split() == ["first", "second"]
    assert namespace.exec("both", "ls", "/old").split() == ["first"]

    def the_typo_is_named():
        assert "has no snapshot 'absent'" in namespace.events("typo")

    eventually(the_typo_is_named)


def test_a_deployment_sees_a_new_object_of_a_live_dataset_without_a_restart(namespace, add):
    declare(namespace, consistency="Live")
    template = manifests.pod("reader", restartPolicy="Always")
    namespace.apply(controller("apps/v1", "Deployment", template, selector={"matchLabels": {"app": "reader"}}))
    (pod,) = running(namespace, 1)
    assert namespace.exec(pod, "ls", "/data").split() == ["first"]
    add("second")

    def it_is_read():
        assert namespace.exec(pod, "sh", "-c", "cat /data/*") == "12"

    eventually(it_is_read)
