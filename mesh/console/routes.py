"""The console's routes."""

from collections.abc import Callable

from aiohttp import web

from mesh.api.history import History
from mesh.registry.registry import Registry


def console_routes(
    registry: Registry, history: History, check_reader: Callable[[web.Request], None]
) -> list[web.RouteDef]:
    return []
