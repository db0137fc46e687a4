"""Runs an HTTP listener, and the one for /metrics, /ready and /live."""

import os
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from mesh.errors import Code, MeshError


@asynccontextmanager
async def serve_http(
    app: web.Application,
    host: str,
    port: int,
    *,
    tls: ssl.SSLContext | None = None,
    reuse_port: bool = False,
    grace_s: float = 1,
) -> AsyncIterator[int]:
    """Yields the port as bound."""
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=grace_s
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(
                runner, host, port, ssl_context=tls, reuse_port=reuse_port, backlog=1024
            ).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise MeshError(
                Code.UNAVAILABLE,
                f"cannot listen on {host}:{port}: {cause}; choose another port, or 0 for any",
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def serve_status(
    host: str,
    port: int,
    ready: Callable[[], bool],
    *,
    routes: Iterable[web.RouteDef] = (),
    tls: ssl.SSLContext | None = None,
) -> AbstractAsyncContextManager[int]:
    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def live(_: web.Request) -> web.Response:
        return web.Response(text="live\n")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ready\n") if ready() else web.Response(status=503)

    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/live", live), web.get("/ready", readiness), *routes]
    )
    return serve_http(app, host, port, tls=tls)
