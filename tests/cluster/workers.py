"""What the workers themselves report, asked as the operator asks."""

import base64
import json

from tests.cluster.kubectl import STOKER, eventually, on_node

NODES = ("node1", "node2", "node3")


def statuses(runtime="default"):
    """By node."""
    secret = STOKER.get("secret", f"stoker-worker-{runtime}")
    token = json.loads(base64.b64decode(secret["data"]["runtime.json"]))["token"]
    ask = f"curl -fsS --noproxy '*' --max-time 10 -H 'Authorization: Bearer {token}'"
    return {
        pod["spec"]["nodeName"]: json.loads(
            on_node(pod["spec"]["nodeName"], f"{ask} http://{pod['status'].get('podIP', '127.0.0.1')}:9400/v1/status")
        )
        for pod in STOKER.get("pods", "-l", f"stoker.dev/runtime={runtime}")["items"]
    }


def reported(namespace, field, dataset="imagenet", runtime="default"):
    """One field of one Dataset, by node."""
    return {
        node: report[field]
        for node, status in statuses(runtime).items()
        for report in status["datasets"]
        if report["name"] == f"{namespace.name}/{dataset}"
    }


def await_all_members(runtime="default"):
    def check():
        assert [(each["members"], each["unreachable"]) for each in statuses(runtime).values()] == [(3, [])] * 3

    eventually(check)
