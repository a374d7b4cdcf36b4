"""Real ML libraries save through one mount of a real MinIO, and load through another that shares nothing with it."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.mounts import Mount
from tests.stores.minio import MinIO

PYTHON = Path(__file__).parents[2] / ".venv-libraries/bin/python"


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "options", [[], ["--write-back", "--engine", "pyfuse3"]], ids=["direct", "pyfuse3 with write-back"]
)
def test_what_each_library_saves_it_loads(tmp_path, options):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path / "hub")}
    with MinIO(tmp_path) as minio:
        for step in ("save", "load"):
            (tmp_path / step).mkdir()
            mount = Mount(tmp_path / step, minio.uri(), "--writable", *options, env=minio.env).wait_until_served()
            try:
                command = [PYTHON, Path(__file__).with_name("uses.py"), step, mount.path]
                done = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=280)
                assert done.returncode == 0, done.stderr
                assert mount.stop() == 0
            finally:
                mount.close()
