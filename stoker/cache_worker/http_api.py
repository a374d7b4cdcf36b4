"""The worker's HTTP port: health for kubelet, and status for the operator."""

import asyncio
import hmac

import msgspec
from aiohttp import web

from stoker.api.errors import StokerError
from stoker.cache_worker.worker import Worker
from stoker.protocol.status import HEALTH_ROUTE, STATUS_ROUTE


async def serve_http(worker: Worker, host: str | None, port: int) -> None:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def status(request: web.Request) -> web.Response:
        token, offered = worker.config.runtime.token, request.headers.get("Authorization", "")
        if not token or not hmac.compare_digest(offered.encode(errors="replace"), f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return web.Response(body=msgspec.json.encode(worker.status()), content_type="application/json")

    app = web.Application()
    app.add_routes([web.get(HEALTH_ROUTE, health), web.get(STATUS_ROUTE, status)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise StokerError(f"cannot listen on port {port}: {error.strerror}") from None
        await asyncio.Future()
    finally:
        await runner.cleanup()
