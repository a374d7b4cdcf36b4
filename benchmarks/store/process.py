"""Starts the slow store, and tells clients how to reach it and nothing else."""

import os
import select
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection

import msgspec

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection
from benchmarks.programs import CHECKOUT
from benchmarks.store.server import COUNTS_ROUTE, Counts, Settings

DELAY = 0.030
_TIMEOUT = 60


@dataclass(frozen=True)
class SlowStore:
    port: int

    @property
    def endpoint(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=_TIMEOUT)

    def take_counts(self) -> Counts:
        """What the store has done since the last call."""
        with closing(self.connect()) as connection:
            connection.request("POST", COUNTS_ROUTE)
            return msgspec.json.decode(connection.getresponse().read(), type=Counts)

    def environment(self) -> dict[str, str]:
        """For a client's process: the user's own AWS settings and proxies are left out, and no cloud is probed."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith("AWS_") and not k.lower().endswith("_proxy")}
        return kept | {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "GCSFS_NO_TELEMETRY": "1",
        }


@contextmanager
def slow_store(*collections: Collection, delay: float = DELAY) -> Iterator[SlowStore]:
    # In a session of its own, the store outlives a Ctrl-C until its clients have been stopped.
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.store.server"],
        cwd=CHECKOUT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdin and process.stdout
            process.stdin.write(msgspec.json.encode(Settings(list(collections), delay)) + b"\n")
            process.stdin.flush()
            if not select.select([process.stdout], [], [], _TIMEOUT)[0] or not (port := process.stdout.readline()):
                raise RunFailed("the slow store did not start")
            yield SlowStore(int(port))
        finally:
            process.kill()
