"""The examples of jobs. Kubeflow's controllers do not run here, so their pods are made as they would make them."""

import json
import os

import pytest

from tests.cluster import manifests
from tests.cluster.kubectl import ROOT, eventually, new_namespace
from tests.cluster.manifests import digests, example
from tests.libraries.python import PYTHON, pictures


@pytest.fixture(scope="module")
def jobs(objects):
    with new_namespace(security="baseline") as created:
        created.apply(manifests.secret(), manifests.dataset())
        yield created


def runnable(template):
    for container in template["spec"]["containers"]:
        container.update(image=os.environ["STOKER_TEST_IMAGE"], imagePullPolicy="Never")
    return template


def pods_of(job, replica_specs):
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": spec["template"]["metadata"] | {"name": f"{job['metadata']['name']}-{role.lower()}-{index}"},
            "spec": runnable(spec["template"])["spec"] | {"restartPolicy": spec.get("restartPolicy", "Never")},
        }
        for role, spec in replica_specs.items()
        for index in range(spec["replicas"])
    ]


def mpi_pods(job):
    """The workers wait, and mpirun starts its arguments in each."""
    specs = job["spec"]["mpiReplicaSpecs"]
    launcher, worker = (specs[role]["template"]["spec"]["containers"][0] for role in ("Launcher", "Worker"))
    worker["command"] = launcher["args"]
    return pods_of(job, {"Worker": specs["Worker"]})


def trainer_pods(job):
    """The runtime has one replicated job, `node`, with a container of that name."""
    trainer, (patch,) = job["spec"]["trainer"], job["spec"]["runtimePatches"]
    (replicated,) = patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"]
    container = {"name": "node", "command": trainer["command"], "resources": trainer["resourcesPerNode"]}
    template = replicated["template"]["spec"]["template"] | {"spec": {"containers": [container]}}
    return pods_of(job, {replicated["name"]: {"replicas": trainer["numNodes"], "template": template}})


@pytest.mark.parametrize(
    ("name", "make_pods"),
    [
        ("pytorchjob.yaml", lambda job: pods_of(job, job["spec"]["pytorchReplicaSpecs"])),
        ("tfjob.yaml", lambda job: pods_of(job, job["spec"]["tfReplicaSpecs"])),
        ("mpijob.yaml", mpi_pods),
        ("trainjob.yaml", trainer_pods),
    ],
)
def test_every_pod_of_a_kubeflow_job_reads_all_the_data_on_the_gpu_node(jobs, objects, name, make_pods):
    pods = jobs.apply(*make_pods(*example(name)))["items"]
    assert len(pods) == 2
    for name in (pod["metadata"]["name"] for pod in pods):
        jobs.await_status("pod", name, phase="Succeeded")
        assert set(jobs.kubectl("logs", name).splitlines()) == digests(objects["imagenet"], "/data")


def test_the_job_with_a_claim_and_an_inline_volume(jobs, objects):
    (job,) = example("claim.yaml")
    runnable(job["spec"]["template"])
    jobs.apply(job)
    jobs.await_status("job", "read-by-claim", succeeded=1)
    chosen = {path: data for path, data in objects["imagenet"].items() if path.startswith(("train/", "model"))}
    assert set(jobs.kubectl("logs", "job/read-by-claim").splitlines()) == digests(chosen, "/data")


def test_the_model_server_serves_a_new_model_without_a_restart(jobs, upload):
    upload("models", {"current": b"weights"})
    *data, deployment = example("serving.yaml")
    runnable(deployment["spec"]["template"])
    jobs.apply(*data, deployment)
    jobs.await_status("deployment", "model-server", readyReplicas=1)
    jobs.await_status("preloadjob", "models", phase="Complete")
    upload("models", {"current": b"better weights"})

    def it_is_served():
        fetch = "import urllib.request; print(urllib.request.urlopen('http://127.0.0.1:8000/current').read().decode())"
        assert jobs.exec("deployment/model-server", "python", "-c", fetch, container="server") == "better weights\n"

    eventually(it_is_served)


def test_the_resnet_job_trains(upload, tmp_path):
    """The tests' image has no PyTorch, so the pod borrows this machine's."""
    if not (packages := next(PYTHON.parents[1].glob("lib/python3.11/site-packages"), None)):
        pytest.skip("needs the libraries of `make test-libraries`, for Python 3.11")
    upload("pictures", {f"train/{path}": content for path, content in pictures(tmp_path).items()})
    (job,) = example("resnet/job.yaml")
    pod = runnable(job["spec"]["template"])["spec"]
    pod["volumes"].append({"name": "libraries", "hostPath": {"path": str(packages), "type": "Directory"}})
    (container,) = pod["containers"]
    container["volumeMounts"].append({"name": "libraries", "mountPath": "/libraries", "readOnly": True})
    container["command"] += ["--epochs=2", "--batch=8", "--size=48", "--loaders=1"]
    container.update(env=[{"name": "PYTHONPATH", "value": "/libraries"}], resources={})
    with new_namespace(security="privileged") as team:
        team.kubectl("create", "configmap", "resnet", "--from-file", str(ROOT / "examples/resnet/train.py"))
        team.apply(manifests.secret(), manifests.dataset(source={"uri": "s3://ml-data/pictures"}), job)
        team.await_status("job", "resnet", succeeded=1)
        lines = team.kubectl("logs", "job/resnet").splitlines()
    assert [len(json.loads(line)["losses"]) for line in lines if line.startswith("{")] == [4, 4]


def test_every_example_is_used_by_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests/cluster").glob("*.py"))
    names = [path.relative_to(ROOT / "examples") for path in (ROOT / "examples").rglob("*.yaml")]
    assert [name for name in names if f'"{name}"' not in tests] == []
