import pytest

from stoker.csi.cluster import Metadata, Owner
from stoker.csi.owners import job_of

VERSIONS = {"Job": "batch/v1", "CronJob": "batch/v1", "JobSet": "jobset.x-k8s.io/v1alpha2"}
POD = "/api/v1/namespaces/team/pods/train"
JOB = "/apis/batch/v1/namespaces/team/jobs/it"
REPLICAS = "/apis/apps/v1/namespaces/team/replicasets/it"


def owned(uid, kind, controller=True):
    """An owner's uid is its kind."""
    return Metadata(uid, [Owner(VERSIONS.get(kind, "apps/v1"), kind, "it", kind, controller)])


@pytest.mark.parametrize(
    ("objects", "job"),
    [
        ({POD: Metadata("pod")}, ""),
        ({POD: owned("pod", "Job", controller=False)}, ""),
        ({POD: owned("a newer pod", "Job")}, ""),
        ({POD: owned("pod", "StatefulSet")}, "StatefulSet"),
        ({POD: owned("pod", "Job")}, "Job"),
        ({POD: owned("pod", "Job"), JOB: owned("Job", "CronJob")}, "Job"),
        ({POD: owned("pod", "Job"), JOB: owned("Job", "JobSet")}, "JobSet"),
        ({POD: owned("pod", "Job"), JOB: owned("Job", "Job")}, "Job"),
        ({POD: owned("pod", "ReplicaSet"), REPLICAS: owned("ReplicaSet", "Deployment")}, ""),
    ],
)
async def test_a_pods_job_is_its_top_controller(objects, job):
    async def read(path):
        return objects.get(path)

    assert await job_of(read, "team", "train", "pod") == job
