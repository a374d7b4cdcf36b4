"""The worker's process."""

import argparse
import os
from collections.abc import AsyncIterator
from pathlib import Path

from stoker.cache_worker.config_file import watch_file
from stoker.cache_worker.worker import Worker
from stoker.protocol import process
from stoker.protocol.config import WorkerConfig


async def serve(configs: AsyncIterator[WorkerConfig], socket_path: Path, port: int | None) -> None:
    os.umask(0o022)  # servers of any uid read the cache, through directories that only they are shown
    worker = Worker(await anext(configs))
    work = [worker.run(socket_path, configs)]
    if port:
        from stoker.cache_worker.http_api import serve_http

        work.append(serve_http(worker, None, port))
    await process.until_first(*work)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m stoker.cache_worker")
    parser.add_argument("--socket", type=Path, required=True, help="where keepers connect")
    parser.add_argument("--port", type=int, help="of the HTTP API; none without it")
    feed = parser.add_mutually_exclusive_group(required=True)
    feed.add_argument("--config", type=Path, help="follow this file")
    feed.add_argument("--runtime", help="follow this CacheRuntime's Secrets")
    parser.add_argument("--namespace", help="of those Secrets")
    parser.add_argument("--saved-config", type=Path, help="where their last value is kept; on tmpfs")
    arguments = parser.parse_args()
    if arguments.config:
        configs = watch_file(arguments.config)
    elif arguments.namespace and arguments.saved_config:
        from stoker.cache_worker.config_secrets import watch_secrets

        configs = watch_secrets(arguments.namespace, arguments.runtime, arguments.saved_config)
    else:
        parser.error("--runtime needs --namespace and --saved-config")
    process.run("worker", serve(configs, arguments.socket, arguments.port))


if __name__ == "__main__":
    main()
