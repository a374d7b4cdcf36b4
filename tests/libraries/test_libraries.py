"""Real ML libraries save through one mount of a real MinIO, and load through another that shares nothing with it."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.mounts import Mount
from tests.e2e.serving import Served
from tests.stores.minio import MinIO

PYTHON = Path(__file__).parents[2] / ".venv-libraries/bin/python"


def run_offline(home, *command, env=None):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(home / "hub")}
    done = subprocess.run(
        [PYTHON, *command], env=os.environ | offline | (env or {}), capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "options", [[], ["--write-back", "--engine", "pyfuse3"]], ids=["direct", "pyfuse3 with write-back"]
)
def test_what_each_library_saves_it_loads(tmp_path, options):
    with MinIO(tmp_path) as minio:
        for step in ("save", "load"):
            (tmp_path / step).mkdir()
            mount = Mount(tmp_path / step, minio.uri(), "--writable", *options, env=minio.env).wait_until_served()
            try:
                run_offline(tmp_path, Path(__file__).with_name("uses.py"), step, mount.path)
                assert mount.stop() == 0
            finally:
                mount.close()


@pytest.mark.timeout(600)
def test_with_no_mount(tmp_path):
    with MinIO(tmp_path) as minio, Served(tmp_path, minio.uri(), "--writable", env=minio.env) as served:
        # Offline, `datasets` refuses every URL. So it is on, with its hub here and nothing to report.
        own_hub = {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": served.url, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        run_offline(tmp_path, Path(__file__).with_name("no_mount.py"), env=served.env | own_hub)
        assert "table/3.parquet" in minio.contents()
