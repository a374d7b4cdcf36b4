import subprocess
import sys

import pytest

from benchmarks.programs import CHECKOUT
from tests.chaos import load, machine_faults
from tests.e2e.mounts import needs_root


@needs_root
@pytest.mark.timeout(600)
def test_each_fault_is_survived_and_nothing_is_left():
    command = [sys.executable, "-m", "tests.chaos", "--brief", "--seed", "1"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=580)
    count = len(machine_faults.ALL)
    assert f"{count} of {count} faults survived, 0 errors" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("kind", load.READERS)
def test_a_load_notices_wrong_bytes_and_names(tmp_path, kind):
    contents = {key: load.content(key, size) for key, size in load.SIZES.items()}
    for key, size in load.SIZES.items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(bytes(size + 1))
    with pytest.raises(load.WrongBytes):
        getattr(load.Load(tmp_path, contents), kind)()
