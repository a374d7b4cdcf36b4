"""The worker: keeps its Datasets in step with its configuration, and serves them."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from stoker.api.errors import NotFound
from stoker.cache_worker.catalog_file import CatalogFile
from stoker.cache_worker.dataset import Dataset
from stoker.cache_worker.gate import Gate
from stoker.cache_worker.session import Session
from stoker.cache_worker.tier import Tier
from stoker.protocol.config import WorkerConfig
from stoker.protocol.process import until_first
from stoker.protocol.sockets import Listener
from stoker.protocol.status import WorkerStatus

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._tiers = [Tier(tier) for tier in config.runtime.tiers]
        self._gate = Gate()
        self._datasets: dict[str, Dataset] = {}

    async def run(self, socket_path: Path, updates: AsyncIterator[WorkerConfig]) -> None:
        loading = asyncio.gather(*(tier.load() for tier in self._tiers))
        if any(tier.doubtful_since is not None for tier in self._tiers):
            await loading  # servers open cache files by themselves, so none may be served before the doubtful are gone
        await self._apply(self.config)
        listener = Listener(socket_path, 0o600, lambda sock: Session(sock, self.dataset))
        try:
            await until_first(self._follow(updates), self._tidy(loading), *(tier.maintain() for tier in self._tiers))
        finally:
            listener.close()
            await asyncio.gather(*(dataset.close() for dataset in self._datasets.values()))

    def dataset(self, name: str) -> Dataset:
        for dataset in self._datasets.values():
            if dataset.config.name == name:
                return dataset
        raise NotFound(f"this node's worker has no Dataset {name}")

    def status(self) -> WorkerStatus:
        return WorkerStatus(
            cache_size=sum(tier.size for tier in self._tiers),
            cache_used=sum(tier.used for tier in self._tiers),
            datasets=[dataset.status(dataset.current) for dataset in self._datasets.values()],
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
        self.config = config
        sizes = {Path(tier.path): tier.size for tier in config.runtime.tiers}
        if list(sizes) != [tier.root.parent for tier in self._tiers]:
            log.warning("the cache directories have changed, which takes effect when the worker restarts")
        for tier in self._tiers:
            tier.size = sizes.get(tier.root.parent, tier.size)
        wanted = {dataset.uid: dataset for dataset in config.datasets}
        for uid, dataset_config in wanted.items():
            if uid in self._datasets:
                self._datasets[uid].reconfigure(dataset_config)
            else:
                self._datasets[uid] = Dataset(dataset_config, self._tiers, self._gate)
        gone = [self._datasets.pop(uid) for uid in self._datasets.keys() - wanted.keys()]
        for dataset in gone:
            for mount in list(dataset.mounts):
                mount.dismiss()
            await dataset.close()
        for tier in self._tiers:
            for uid in tier.shelves.keys() - wanted.keys():
                if config.runtime.keep_unlisted:
                    for catalog in CatalogFile.stored(tier, tier.shelves[uid]):
                        catalog.close()
                        catalog.remove()
                else:
                    await tier.remove_shelf(uid)
