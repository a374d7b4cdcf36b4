"""The cluster's benchmarks from end to end, at sizes where their timings mean nothing."""

import json
import sys

from tests.cluster.kubectl import run

TINY = (
    "--small-files 20 --large-files 2 --large-size 5Mi --random-reads 100 --rounds 2"
    " --datasets 2 --pods 2 --quiet-seconds 1"
)


def test_they_measure_every_row_and_clean_up(tmp_path):
    report = tmp_path / "report.json"
    run(sys.executable, "-m", "benchmarks", "sidecar", "control", *TINY.split(), "--json", report, timeout=240)
    sidecar, control = json.loads(report.read_text())["results"]
    assert [row["measured"]["value"] > 0 for row in sidecar["rows"]] == [True] * 8
    assert [row["measured"]["value"] > 0 for row in control["rows"] if row["peer"]] == [True] * 3
    assert "benchmark-" not in run("kubectl", "get", "namespaces", "-o", "name")
