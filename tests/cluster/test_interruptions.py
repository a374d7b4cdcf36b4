"""What pods notice when a part of Stoker is late, stuck or replaced."""

from tests.cluster import manifests
from tests.cluster.kubectl import eventually, mounts_of, on_node, replace
from tests.cluster.manifests import READ_ALL, digests


def test_a_pod_whose_dataset_is_not_ready_says_why_and_then_starts(namespace):
    namespace.apply(manifests.dataset(), manifests.pod("early"))
    namespace.await_event("early", "Dataset imagenet is not ready: there is no Secret 's3-keys'")
    namespace.apply(manifests.secret())
    namespace.await_status("pod", "early", phase="Running")
    assert namespace.exec("early", "cat", "/data/with space.txt") == "text"


def test_cold_reads_work_after_the_node_plugin_and_the_worker_are_replaced(namespace, objects):
    namespace.apply(manifests.secret(), manifests.dataset(preload="Never"))
    pod = namespace.start(manifests.pod("survivor"))
    for component in ("node-plugin", "worker"):
        replace(component, pod["spec"]["nodeName"])
    assert set(namespace.exec("survivor", "sh", "-c", READ_ALL).splitlines()) == digests(objects["imagenet"], ".")
    namespace.kubectl("delete", "pod", "survivor")
    assert mounts_of(pod) == []


def test_a_pod_with_a_frozen_sidecar_and_a_waiting_reader_can_be_deleted(team):
    pod = team.start(manifests.pod("frozen", terminationGracePeriodSeconds=1))
    team.exec("frozen", "sh", "-c", "kill -STOP -1", container="stoker")
    reader = team.exec("frozen", "sh", "-c", "cat /data/model.bin >/dev/null 2>&1 & echo $!").strip()

    def the_reader_waits():
        assert team.exec("frozen", "cat", f"/proc/{reader}/comm").strip() == "cat"
        assert "sleep" in team.exec("frozen", "grep", "State", f"/proc/{reader}/status")

    eventually(the_reader_waits)
    team.kubectl("delete", "pod", "frozen")
    assert mounts_of(pod) == []
    assert pod["metadata"]["uid"] not in on_node(
        pod["spec"]["nodeName"], "ls /var/lib/kubelet/plugins/csi.stoker.dev/mounts"
    )
