"""Picks the source for a storage type, and owns the connections that fetches share.

Client libraries are imported on first use, so that an agent with local models never pays for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from mesh.storage.request import Location
from mesh.storage.source import Source
from mesh.storage.threads import in_thread

if TYPE_CHECKING:
    from mesh.storage.buckets import Buckets
    from mesh.storage.web import WebClient


class Remotes:
    def __init__(self, ambient_credentials: bool) -> None:
        self._ambient_credentials = ambient_credentials
        self._web: WebClient | None = None
        self._buckets: Buckets | None = None

    async def open(self, location: Location) -> Source:
        if location.type in ("http", "hf"):
            if self._web is None:
                await in_thread(lambda: import_module("mesh.storage.hub"))
            from mesh.storage import hub, web

            self._web = self._web or web.WebClient()
            return (hub.HubSource if location.type == "hf" else web.WebSource)(self._web, location)

        if self._buckets is None:
            await in_thread(lambda: import_module("mesh.storage.buckets"))
        from mesh.storage import buckets

        self._buckets = self._buckets or buckets.Buckets(self._ambient_credentials)
        return await self._buckets.open(location)

    async def close(self) -> None:
        web, self._web, self._buckets = self._web, None, None
        if web:
            await web.close()
