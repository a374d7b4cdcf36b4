"""The `sidecar` benchmark from end to end, at sizes where its timings mean nothing."""

import json
import sys

from tests.cluster.kubectl import run

TINY = "--small-files 20 --large-files 2 --large-size 5Mi --random-reads 100 --rounds 2"


def test_the_sidecar_benchmark_measures_every_row_and_cleans_up(tmp_path):
    report = tmp_path / "report.json"
    run(sys.executable, "-m", "benchmarks", "sidecar", *TINY.split(), "--json", report)
    (result,) = json.loads(report.read_text())["results"]
    assert [row["measured"]["value"] > 0 for row in result["rows"]] == [True] * 8
    assert "benchmark-" not in run("kubectl", "get", "namespaces", "-o", "name")
