"""The Python that has the ML libraries."""

import os
import subprocess
from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".venv-libraries/bin/python"


def run_offline(home, *command, env=None):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(home / "hub")}
    done = subprocess.run(
        [PYTHON, *command], env=os.environ | offline | (env or {}), capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def pictures(folder):
    """Fills the folder with JPEG files, and returns their bytes by path."""
    run_offline(folder, Path(__file__).with_name("pictures.py"), folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.jpg")}
