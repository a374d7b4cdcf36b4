"""Runs `stoker serve`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.failure import RunFailed
from benchmarks.machine import free_addresses
from benchmarks.programs import last_line
from benchmarks.stoker_mount import Store, start_stoker, stop_stoker
from benchmarks.workers import wait_until
from stoker.client.endpoint import Endpoint


def free_address() -> str:
    return free_addresses(1)[0]


@contextmanager
def served(store: Store, bucket: str, home: Path, cache_size: int) -> Iterator[Endpoint]:
    """Under the same name."""
    address, log = free_address(), home / "serve.log"
    options = ["--listen", address, "--cache-dir", str(home / "cache"), "--cache-size", str(cache_size)]
    keys = {"STOKER_ACCESS_KEY_ID": "benchmark", "STOKER_SECRET_ACCESS_KEY": "benchmark"}
    process = start_stoker(store, ["serve", f"s3://{bucket}", *options], log, keys)
    try:
        wait_until(lambda: process.poll() is not None or "is served" in log.read_text(), "stoker serve")
        if process.poll() is not None:
            raise RunFailed(f"stoker serve failed: {last_line(log.read_text())}")
        yield Endpoint(f"http://{address}", *keys.values())
    finally:
        stop_stoker(process)
