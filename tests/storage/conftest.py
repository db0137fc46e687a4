import logging
from contextlib import AsyncExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from mesh.storage import download
from tests.support.storage import Pod


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def make_pod(tmp_path, stack, monkeypatch):
    monkeypatch.setattr(download, "BACKOFF_S", (0, 0, 0, 0))

    def make(**settings):
        pod = Pod(tmp_path, **settings)
        stack.push_async_callback(pod.storage.close)
        return pod

    return make


@pytest.fixture
def pod(make_pod):
    return make_pod()


@pytest.fixture
def serve(stack):
    """Starts a server with `.url`, and the `.requests` that it has had."""

    async def start(handler, host="127.0.0.1", tls=None):
        async def record(request):
            server.requests.append(request)
            return await handler(request)

        server = RawTestServer(record, host=host)
        await server.start_server(ssl=tls, logger=logging.getLogger("test-server"))
        stack.push_async_callback(server.close)
        server.requests, server.url = [], str(server.make_url("")).rstrip("/")
        return server

    return start


@pytest.fixture
async def elsewhere(serve, monkeypatch):
    """A proxy that takes every request not meant for loopback, and lets none through."""

    async def refuse(request):
        return web.Response(status=403)

    proxy = await serve(refuse)
    settings = {"http_proxy": proxy.url, "https_proxy": proxy.url, "no_proxy": "127.0.0.1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.upper(), value)
    return proxy
