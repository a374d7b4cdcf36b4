"""A worker from start to end."""

import os
from collections.abc import AsyncIterator
from pathlib import Path

from stoker.cache_worker.allocation import tune_allocation
from stoker.cache_worker.worker import Worker
from stoker.protocol.config import WorkerConfig
from stoker.protocol.process import until_first


async def serve(
    configs: AsyncIterator[WorkerConfig],
    socket_path: Path,
    http: tuple[str | None, int] | None,
    s3: str = "",
    metrics: str = "",
) -> None:
    """`s3` and `metrics` are addresses to listen at. What is not asked for is not imported, for a mount's start."""
    os.umask(0o022)  # servers of any uid read the cache, through directories that only they are shown
    tune_allocation()
    worker = Worker(await anext(configs))
    work = [worker.run(socket_path, configs)]
    if http:
        from stoker.cache_worker.http_api import serve_http

        work.append(serve_http(worker, *http))
    if s3:
        from stoker.cache_worker.s3.server import serve_s3

        work.append(serve_s3(worker, s3))
    if metrics:
        from stoker.cache_worker.metrics import families
        from stoker.protocol.metrics import Exporter

        work.append(Exporter(lambda: families(worker.status())).serve(metrics))
    await until_first(*work)
