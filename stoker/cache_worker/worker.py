"""The worker: keeps its Datasets in step with its configuration, and serves them to mounts and to peers."""

import asyncio
import functools
import logging
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

from stoker.api.errors import NotFound
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.filling.lanes import Lanes
from stoker.cache_worker.peer_requests import answer_peer
from stoker.cache_worker.peers.roster import Roster
from stoker.cache_worker.peers.server import PeerServer
from stoker.cache_worker.session import Session
from stoker.cache_worker.snapshots.catalog_file import CatalogFile
from stoker.cache_worker.tiers.scrub import Scrub
from stoker.cache_worker.tiers.tier import Tier
from stoker.cache_worker.writing.sending import Buffers
from stoker.protocol.addresses import listen
from stoker.protocol.config import AccessKey, WorkerConfig
from stoker.protocol.process import spawn, until_first
from stoker.protocol.quarantine import Quarantine
from stoker.protocol.sockets import Listener
from stoker.protocol.status import TierStatus, WorkerStatus

log = logging.getLogger(__name__)

LEAVING_SECONDS = 600
"""How long the closed files of a deleted Dataset are still tried. What is left then stays on the disk."""


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self.configured = asyncio.Event()
        self.keys: dict[str, AccessKey] = {}
        self._tiers = sorted(map(Tier, config.runtime.tiers), key=lambda tier: not tier.is_memory)
        self._datasets: dict[str, Dataset] = {}
        self._leaving: dict[str, tuple[Dataset, asyncio.Task[None]]] = {}
        self._buffers = Buffers()
        self._roster = Roster(self._tiers[-1].born, config.tls_dir)
        self._peer_socket = listen(config.listen, "peers") if config.listen else None
        handler = functools.partial(answer_peer, self._datasets)
        self._peer_server = PeerServer(handler, config.tls_dir)
        self._lanes = Lanes(self._roster, handler, self._peer_socket, config.tls_dir)

    async def run(self, socket_path: Path, updates: AsyncIterator[WorkerConfig]) -> None:
        loading = asyncio.gather(*(tier.load() for tier in self._tiers))
        if any(tier.needs_checking for tier in self._tiers):
            await loading  # servers open cache files by themselves, so none may be served before the doubtful are gone
        await self._apply(self.config)
        self.configured.set()
        quarantine = Quarantine()
        listener = Listener(socket_path, 0o600, lambda sock: Session(sock, self.dataset, quarantine))
        work = [self._follow(updates), self._tidy(loading), *(tier.maintain() for tier in self._tiers)]
        work += [Scrub(tier).run() for tier in self._tiers]
        if self._peer_socket:
            work.append(self._peer_server.serve(self._peer_socket.dup()))
        try:
            await until_first(*work)
        finally:
            listener.close()
            closing = [self._datasets.pop(uid) for uid in list(self._datasets)]
            for dataset in closing:  # first, so that servers repeat their calls and hear of no failure
                for mount in list(dataset.mounts):
                    mount.dismiss()
            self._roster.close()
            await asyncio.gather(self._lanes.close(), *(dataset.close() for dataset in closing))
            for tier in self._tiers:
                tier.close()

    def dataset(self, name: str) -> Dataset:
        for dataset in self._datasets.values():
            if dataset.is_named(name):
                return dataset
        raise NotFound(f"this node's worker has no Dataset {name}")

    def status(self) -> WorkerStatus:
        roster = self._roster
        return WorkerStatus(
            cache_size=sum(tier.size for tier in self._tiers),
            cache_used=sum(tier.used for tier in self._tiers),
            datasets=[dataset.report() for dataset in self._datasets.values()],
            client=not roster.me.weight,
            members=len(roster.others) + 1,
            tiers=[
                TierStatus(
                    path=str(t.root.parent), medium="Memory" if t.is_memory else "Disk", size=t.size, used=t.used
                )
                for t in self._tiers
            ],
            kernel=os.uname().release,
            time=time.time(),
            unreachable=[member.name for member in roster.others if not roster.answers(member)],
        )

    async def _follow(self, updates: AsyncIterator[WorkerConfig]) -> None:
        async for config in updates:
            await self._apply(config)
        await asyncio.Future()

    async def _tidy(self, loading: "asyncio.Future[list[None]]") -> None:
        await loading
        while True:
            await asyncio.sleep(1)
            for dataset in self._datasets.values():
                dataset.tidy()

    async def _apply(self, config: WorkerConfig) -> None:
        sizes = {Path(tier.path): tier.size for tier in config.runtime.tiers}
        if sizes.keys() != {tier.root.parent for tier in self._tiers} or config.listen != self.config.listen:
            log.warning(
                "the cache directories or the address have changed, which takes effect when the worker restarts"
            )
        for tier in self._tiers:
            tier.size = sizes.get(tier.root.parent, tier.size)
        self.config, self.keys = config, {key.id: key for key in config.keys}
        self._peer_server.name, self._peer_server.secret = config.name, config.runtime.secret
        self._roster.configure(config)
        self._lanes.configure(config)
        wanted = {dataset.uid: dataset for dataset in config.datasets}
        for uid, dataset_config in wanted.items():
            if uid in self._leaving:
                self._datasets[uid], task = self._leaving.pop(uid)
                task.cancel()
            if uid in self._datasets:
                self._datasets[uid].configure(dataset_config)
            else:
                self._datasets[uid] = Dataset(dataset_config, self._tiers, self._roster, self._lanes, self._buffers)
        gone = [self._datasets.pop(uid) for uid in self._datasets.keys() - wanted.keys()]
        for dataset in gone:
            for mount in list(dataset.mounts):
                mount.dismiss()
            if dataset.desks.is_empty:
                await dataset.close()
            else:
                self._leaving[dataset.config.uid] = dataset, spawn(self._see_off(dataset))
        await self._clear_unlisted()

    async def _see_off(self, dataset: Dataset) -> None:
        if left := await dataset.desks.drain(None, LEAVING_SECONDS, ended=True):
            log.error("%s is deleted, and %s", dataset.config.name, left)
        del self._leaving[dataset.config.uid]
        await dataset.close()
        await self._clear_unlisted()

    async def _clear_unlisted(self) -> None:
        for tier in self._tiers:
            unlisted = tier.shelves.keys() - self._datasets.keys() - self._leaving.keys()
            if self.config.runtime.keep_unlisted:
                _trim_catalogs(tier, unlisted)
            else:
                for uid in unlisted:
                    await tier.remove_shelf(uid)


def _trim_catalogs(tier: Tier, unlisted: set[str]) -> None:
    """Catalogs cannot be evicted, so those of datasets that may never come back get a fixed part of the tier."""
    room = tier.size // 8
    catalogs = [catalog for uid in unlisted for catalog in CatalogFile.stored(tier, tier.shelves[uid])]
    for catalog in sorted(catalogs, key=lambda each: -each.tree.summary.started_ns):
        catalog.close()
        room -= catalog.size
        if room < 0:
            catalog.remove()
