"""The workers' side of a PreloadJob."""

import signal
import time

import pytest

from stoker.protocol.config import JobConfig
from tests.e2e.mounts import MIB, epoch, fill
from tests.polling import until


def reports(cluster):
    return [job for node in cluster.nodes for job in node.status()["jobs"]]


def finished(cluster):
    owners = sum(bool(node.member.weight) for node in cluster.nodes)
    return until(lambda: sum(job["done"] for job in reports(cluster)) == owners and reports(cluster), 60)


def total(jobs, field):
    return sum(job[field] for job in jobs)


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_worker_loads_its_share_of_the_selection(cluster, s3, replicas):
    wanted = fill(s3, 60, 1000) | fill(s3, 1, 30 * MIB, "train/large") | fill(s3, 2, 0, "train/empty")
    fill(s3, 5, 1000, "train/tmp")
    fill(s3, 5, 1000, "test")
    size = sum(map(len, wanted.values()))
    cluster.dataset(
        cache={"replicas": replicas}, jobs=(JobConfig(uid="j", include=("train/**",), exclude=("**/tmp",)),)
    )
    (client,) = cluster.add(weight=0)
    cluster.start(3)
    jobs = finished(cluster)
    assert {(job["files"], job["totalBytes"], job["missingFiles"]) for job in jobs} == {(63, size, 0)}
    assert total(jobs, "cachedBytes") == total(jobs, "shareBytes") == replicas * size
    assert total(jobs, "cachedFiles") == pytest.approx(63)
    epoch(client.mount(), wanted)
    assert s3.bytes_sent == size


def test_every_node_gets_whole_files_that_spare_copies_do_not_displace(cluster, s3):
    model, rest = fill(s3, 1, 21 * MIB, "model"), fill(s3, 100, 500_000)
    cluster.dataset(jobs=(JobConfig(uid="j", include=("model",), placement="EveryNode"),))
    nodes = cluster.start(3, size=50 * MIB)
    assert [job["cachedBytes"] for job in finished(cluster)] == [21 * MIB] * 3
    assert s3.bytes_sent == 21 * MIB
    folder = nodes[0].mount()
    epoch(folder, rest)
    misses = folder.status()["misses"]
    epoch(folder, model)
    assert folder.status()["misses"] == misses


def test_a_job_says_what_failed_and_what_did_not_fit(cluster, s3):
    fill(s3, 10, 1000, "few")
    fill(s3, 300, 100_000)
    s3.fail(403, op="GET", key="few/0004")
    cluster.dataset(jobs=(JobConfig(uid="few", include=("few",)),))
    cluster.start(2, size=4 * MIB)
    (failed,) = [job for job in finished(cluster) if job["missingFiles"]]
    assert (failed["missing"], failed["shareBytes"] - failed["cachedBytes"]) == (["few/0004"], 1000)
    assert failed["firstFailure"].startswith("few/0004: ")
    cluster.change(jobs=(JobConfig(uid="all", include=("train",)),))
    until(lambda: {job["uid"] for job in reports(cluster)} == {"all"})
    jobs = finished(cluster)
    assert all(job["noRoom"] and job["missing"] for job in jobs)
    assert total(jobs, "missingFiles") * 100_000 + total(jobs, "cachedBytes") == 300 * 100_000


def test_a_slow_job_lets_readers_by_stops_when_suspended_and_resumes_after_a_restart(cluster, s3):
    files = fill(s3, 200, 10_000)
    cluster.dataset(jobs=(JobConfig(uid="j", bandwidth=50_000),))
    nodes = cluster.start(2)
    until(lambda: total(reports(cluster), "cachedBytes") > 50_000)
    epoch(nodes[0].mount(), {"train/0199": files["train/0199"]})
    cluster.change(jobs=(JobConfig(uid="j", active=False),))
    until(lambda: not reports(cluster))
    assert s3.count("GET") < 200
    assert not any(node.status()["preloading"] for node in nodes)
    nodes[1].stop(signal.SIGKILL)
    cluster.start()
    cluster.change(jobs=(JobConfig(uid="j"),))
    assert total(finished(cluster), "cachedBytes") == 200 * 10_000
    assert s3.count("GET") == 200


def test_the_others_take_over_the_share_of_a_worker_that_leaves(cluster, s3):
    fill(s3, 90, 1000)
    leaving, *others = cluster.start(3)
    until(lambda: all(node.status()["sealed"] for node in others))
    leaving.stop(signal.SIGKILL)
    cluster.change(jobs=(JobConfig(uid="j"),))
    until(lambda: [job["done"] for node in others for job in node.status()["jobs"]] == [True, True])
    cluster.remove(leaving)
    until(lambda: all(len(job["owners"]) == 2 for job in reports(cluster)))
    assert total(finished(cluster), "cachedBytes") == 90 * 1000


def test_metadata_only_lists_again_and_fetches_nothing(cluster, s3):
    fill(s3, 5, 1000)
    nodes = cluster.start(2)
    until(lambda: all(node.status()["sealed"] for node in nodes))
    fill(s3, 5, 1000, "new")
    cluster.change(jobs=(JobConfig(uid="j", metadata_only=True, listed_after_ns=time.time_ns()),))
    assert [job["files"] for job in finished(cluster)] == [10, 10]
    assert s3.count("GET") == 0
