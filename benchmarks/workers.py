"""Several `stoker worker` processes on loopback, each with a mount of the slow store's bucket."""

import json
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.failure import RunFailed
from benchmarks.generated import Collection
from benchmarks.machine import free_addresses, scratch_folder
from benchmarks.options import Options
from benchmarks.programs import last_line
from benchmarks.stoker_mount import StokerMount, kill_group, mounted, start_stoker, stop_stoker
from benchmarks.store.bucket import BUCKET
from benchmarks.store.process import SlowStore, slow_store
from stoker.protocol.config import MIN_TIER_SIZE

_DATASET = "data"
_PROBES = Collection("probes", 2000, 1)
_TIMEOUT = 120


@dataclass(eq=False)
class Node:
    home: Path
    cache_size: int
    weight: int
    address: str
    process: subprocess.Popen[bytes] | None = None

    def is_listening(self) -> bool:
        if self.process and self.process.poll() is not None:
            raise RunFailed(f"stoker worker failed: {last_line((self.home / 'worker.log').read_text())}")
        return (self.home / "socket").exists()


class Workers:
    """If they are not `joined`, each is a cache of its own. Nothing is preloaded, so only reads reach the store."""

    def __init__(
        self, store: SlowStore, scratch: Path, stack: ExitStack, engine: str, joined: bool, cache: dict[str, object]
    ) -> None:
        self.store, self.scratch = store, scratch
        self._stack, self._engine, self._joined, self._cache = stack, engine, joined, cache
        self._nodes: list[Node] = []
        self._mounts: dict[Node, StokerMount] = {}
        self._secret = secrets.token_hex(16)
        self._probes = iter(range(_PROBES.count))

    def start(self, owners: Sequence[int], clients: Sequence[int] = ()) -> list[StokerMount]:
        """Adds a worker for each cache size, and returns their mounts once all the workers use each other."""
        sizes = [(size, 1) for size in owners] + [(size, 0) for size in clients]
        added = [
            Node(Path(tempfile.mkdtemp(dir=self.scratch)), max(size, MIN_TIER_SIZE), weight, address)
            for (size, weight), address in zip(sizes, free_addresses(len(sizes)), strict=True)
        ]
        self._nodes += added
        for node in self._nodes:
            self._configure(node)
        for node in added:
            arguments = ["worker", "--config", str(node.home / "worker.yaml")]
            node.process = start_stoker(self.store, arguments, node.home / "worker.log")
            self._stack.callback(stop_stoker, node.process)
        wait_until(lambda: all(node.is_listening() for node in added), "the workers to start")
        for node in added:
            options = ["--worker", str(node.home / "socket"), "--engine", self._engine]
            self._mounts[node] = self._stack.enter_context(mounted(self.store, node.home, _DATASET, options))
        wait_until(lambda: all(mount.status().sealed for mount in self._mounts.values()), "the listing")
        if self._joined:
            for node in self._nodes:
                self._reach_owners(node)
        if added == self._nodes:  # whatever a later change of members fetches is to be counted
            self.store.take_counts()
        return [self._mounts[node] for node in added]

    def kill(self, mount: StokerMount) -> None:
        """The worker behind `mount`. It stays on the others' lists of members."""
        (process,) = (node.process for node, its in self._mounts.items() if its is mount)
        assert process
        kill_group(process)

    def _configure(self, node: Node) -> None:
        source = {"uri": f"s3://{BUCKET}", "endpoint": self.store.endpoint}
        config: dict[str, object] = {
            "name": self._name(node),
            "socket": "socket",
            "tiers": [{"path": "cache", "size": node.cache_size}],
            "datasets": [{"name": _DATASET, "sources": [source], "preload": "Never", "cache": self._cache}],
        }
        if self._joined:
            members = [{"name": self._name(n), "address": n.address, "weight": n.weight} for n in self._nodes]
            config |= {"members": members, "secret": self._secret}
        (node.home / "draft").write_text(json.dumps(config))
        (node.home / "draft").replace(node.home / "worker.yaml")

    def _name(self, node: Node) -> str:
        return f"node{self._nodes.index(node)}"

    def _reach_owners(self, node: Node) -> None:
        """Reads cold files of one byte on `node` until each other owner has fetched one for it."""
        owners = [mount for other, mount in self._mounts.items() if other.weight and other is not node]
        before = [owner.status().fetches for owner in owners]

        def probe() -> bool:
            if (number := next(self._probes, None)) is None:
                raise RunFailed("the workers do not reach each other")
            (self._mounts[node].path / _PROBES.key(number)).read_bytes()
            return all(owner.status().fetches > fetches for owner, fetches in zip(owners, before, strict=True))

        wait_until(probe, "the workers to reach each other")


@contextmanager
def workers(
    data: Collection, options: Options, disk_bytes: int, *, joined: bool = True, **cache: object
) -> Iterator[Workers]:
    """`cache` is the dataset's settings of that name."""
    with (
        scratch_folder(disk_bytes) as scratch,
        slow_store(data, *([_PROBES] if joined else []), delay=options.delay) as store,
        ExitStack() as stack,
    ):
        yield Workers(store, scratch, stack, options.engine, joined, cache)


def wait_until(condition: Callable[[], bool], what: str, seconds: float = _TIMEOUT) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise RunFailed(f"waited {seconds} s for {what}")
        time.sleep(0.02)
