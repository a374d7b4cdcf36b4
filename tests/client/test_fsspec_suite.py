"""fsspec's own abstract tests, on a writable bucket of a real MinIO."""

import secrets

import pytest
from fsspec.tests import abstract

from tests.e2e.serving import Served
from tests.stores.minio import MinIO


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("fsspec")
    with MinIO(home) as minio, Served(home, minio.uri(), "--writable", env=minio.env) as served:
        yield served


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self, served):
        return served.fs

    @pytest.fixture
    def fs_path(self):
        return f"data/{secrets.token_hex(4)}"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass
