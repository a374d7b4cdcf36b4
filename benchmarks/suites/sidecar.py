"""The cache hits again, in a pod with an injected sidecar on the test cluster, against an emptyDir."""

from pathlib import Path

import msgspec

from benchmarks import generated, readers
from benchmarks.cluster import Cluster, Manifest, filled_bucket, install_stoker, own_namespace
from benchmarks.options import Options
from benchmarks.report import Figure, Result, Row, Target
from benchmarks.suites.hits import READERS_TIMEOUT, hits_result, plan_for, readers_arguments
from benchmarks.usage import pss_bytes
from stoker.api.quantities import MIB
from stoker.protocol.status import MountStatus

_NAME = "hits"
_READER, _SIDECAR = "reader", "stoker"
_MOUNT, _LOCAL, _CODE = "/data", "/local", "/code"
_MEMORY = Target("at most", Figure(80, "MiB"))
# A shell rather than Python, which would share the sidecar's pages and so shrink its PSS.
_OTHER_PROCESSES_ROLLUPS = 'for each in /proc/[0-9]*; do [ "$each" = /proc/$$ ] || cat "$each/smaps_rollup"; done'


def run(options: Options) -> Result:
    cluster = Cluster.from_environment()
    install_stoker(cluster)
    plan = plan_for(options, mount=_MOUNT, local=_LOCAL, cache=None)
    data = readers.collections(plan.small_files, plan.large_files, plan.large_size)
    with filled_bucket(cluster, data) as bucket, own_namespace() as namespace:

        def run_in(container: str, *command: str) -> str:
            return namespace.kubectl("exec", _NAME, "-c", container, "--", *command, timeout=READERS_TIMEOUT)

        namespace.create(cluster.secret(), cluster.dataset(_NAME, bucket), _code())
        namespace.kubectl("wait", "--for=jsonpath={.status.phase}=Ready", f"sds/{_NAME}", "--timeout=120s")
        namespace.create(_pod(cluster))
        namespace.kubectl("wait", "--for=condition=Ready", f"pod/{_NAME}", "--timeout=180s")
        run_in(_READER, "stoker", "preload", _MOUNT)
        output = run_in(_READER, "python", *readers_arguments(plan))
        memory = pss_bytes(run_in(_SIDECAR, "sh", "-c", _OTHER_PROCESSES_ROLLUPS))
        status = msgspec.json.decode(run_in(_READER, "stoker", "status", _MOUNT, "--json"), type=MountStatus)

    result = hits_result("sidecar", plan, output, status, judge_first_pass=False)
    result.peer = "emptyDir"
    result.rows.append(
        Row("summed PSS of the sidecar, after the last pass", Figure(memory / MIB, "MiB"), None, _MEMORY)
    )
    return result


def _code() -> Manifest:
    paths = [Path(str(module.__file__)) for module in (generated, readers)]
    files = {path.name: path.read_text() for path in paths}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": _NAME}, "data": files}


def _pod(cluster: Cluster) -> Manifest:
    reader = {
        "name": _READER,
        "image": cluster.image,
        "imagePullPolicy": "Never",
        "command": ["sleep", str(2 * READERS_TIMEOUT)],
        "env": [{"name": "PYTHONPATH", "value": _CODE}],
        "volumeMounts": [{"name": "local", "mountPath": _LOCAL}, {"name": "code", "mountPath": f"{_CODE}/benchmarks"}],
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": _NAME, "annotations": {"stoker.dev/datasets": f"{_NAME}:{_MOUNT}"}},
        "spec": {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "containers": [reader],
            "volumes": [{"name": "local", "emptyDir": {}}, {"name": "code", "configMap": {"name": _NAME}}],
        },
    }
