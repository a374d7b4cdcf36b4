"""kubectl, helm and the nodes, as the tests use them."""

import json
import os
import shlex
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
STOKER_NAMESPACE = "stoker-system"


class CommandFailed(AssertionError):
    pass


def run(*command, stdin=None, timeout=100):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=timeout)
    if done.returncode:
        raise CommandFailed(f"{shlex.join(map(str, command))[:300]}\n{done.stdout}{done.stderr}")
    return done.stdout


def on_node(node, script):
    return run(*shlex.split(os.environ["STOKER_TEST_NODE_EXEC"]), node, "sh", "-c", script)


def install_chart():
    repository, _, tag = os.environ["STOKER_TEST_IMAGE"].rpartition(":")
    run(
        *("helm", "upgrade", "--install", "stoker", ROOT / "charts/stoker", "--wait", "--timeout=180s"),
        *("--namespace", STOKER_NAMESPACE, "--create-namespace"),
        f"--set=image.repository={repository},image.tag={tag},image.pullPolicy=Never",
        timeout=200,
    )


def eventually(check, seconds=60):
    """Call `check` until it passes its assertions, and return what it returns."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.3)


@dataclass(frozen=True)
class Namespace:
    name: str

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", "--namespace", self.name, *arguments, stdin=stdin)

    def apply(self, *manifests, dry_run=False):
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        options = ["--dry-run=server"] if dry_run else []
        return json.loads(self.kubectl("apply", "-f", "-", "-o", "json", *options, stdin=listing))

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def exec(self, pod, *command, container="main"):
        return self.kubectl("exec", pod, "-c", container, "--", *command)

    def events(self, name):
        events = self.get("events", f"--field-selector=involvedObject.name={name}")["items"]
        return "\n".join(event["message"] for event in events)

    def await_status(self, kind, name, **expected):
        def check():
            status = self.get(kind, name).get("status", {})
            assert status | expected == status, f"{kind} {name}: {status}\n{self.events(name)}"
            return status

        return eventually(check)

    def await_reason(self, kind, name, reason):
        """The message of the Ready condition, once it has this reason."""

        def check():
            conditions = self.get(kind, name).get("status", {}).get("conditions", [])
            assert [condition["reason"] for condition in conditions] == [reason], conditions
            return conditions[0]["message"]

        return eventually(check)

    def start(self, pod):
        name = pod["metadata"]["name"]
        self.apply(pod)
        self.await_status("pod", name, phase="Running")
        return self.get("pod", name)


STOKER = Namespace(STOKER_NAMESPACE)


def mounts_of(pod):
    """The node's mountinfo lines for the pod's CSI volumes."""
    lines = on_node(pod["spec"]["nodeName"], "cat /proc/self/mountinfo").splitlines()
    return [line for line in lines if f"{pod['metadata']['uid']}/volumes/kubernetes.io~csi/" in line]


def replace(component, node=None):
    """Delete the component's pod, on this node if it has several, and wait for the next."""
    selector = ["-l", f"app.kubernetes.io/component={component}"]
    selector += [f"--field-selector=spec.nodeName={node}"] if node else []
    STOKER.kubectl("delete", "pods", *selector)

    def is_ready():
        pods = STOKER.get("pods", *selector)["items"]
        assert [each["ready"] for pod in pods for each in pod["status"].get("containerStatuses", [])] == [True]

    eventually(is_ready)
