import os

import pytest

from tests.e2e.mounts import Mount
from tests.e2e.workers import Cluster
from tests.stores.minio import MinIO
from tests.stores.s3 import FakeS3


@pytest.fixture(autouse=True)
def fuse():
    if not os.path.exists("/dev/fuse"):
        pytest.skip("this machine lacks /dev/fuse")


@pytest.fixture
def s3():
    with FakeS3() as store:
        yield store


@pytest.fixture
def cluster(tmp_path, s3):
    """Workers that share the fake bucket as the dataset `data`. Any line in their logs that is not expected fails."""
    workers = Cluster(tmp_path, s3)
    yield workers
    workers.close()


@pytest.fixture(params=["direct", "plain", "pyfuse3"])
def engine(request):
    """The options for each way that reads can be served."""
    if request.param == "pyfuse3":
        pytest.importorskip("pyfuse3")
    return {"direct": [], "plain": ["--no-passthrough"], "pyfuse3": ["--engine", "pyfuse3"]}[request.param]


@pytest.fixture(params=["direct", "pyfuse3"])
def writing(request):
    """The options of a writable mount, on each engine."""
    if request.param == "pyfuse3":
        pytest.importorskip("pyfuse3")
    return ["--writable", "--engine", request.param]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with MinIO(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def mount(tmp_path, s3):
    """Mounts the fake bucket, or `source`. Any line in a mount's log that the test did not expect fails it."""
    mounts = []

    def start(*options, source=None, env=None, **more):
        folder = tmp_path / f"mount {len(mounts)}"
        folder.mkdir()
        mounts.append(Mount(folder, source or s3.uri(), *options, env=env or s3.env, **more))
        return mounts[-1].wait_until_served()

    yield start
    for each in mounts:
        each.stop()
    for each in mounts:
        each.close()
