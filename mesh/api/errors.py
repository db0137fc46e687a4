"""Turns a `MeshError` in any method of a servicer into that call's status."""

import inspect
from collections.abc import AsyncIterator, Callable
from functools import wraps
from typing import Any, TypeVar

import grpc

from mesh.errors import MeshError

C = TypeVar("C", bound=type)

_CODES = {code.value[0]: code for code in grpc.StatusCode}
# Clients refuse trailers over 8 KiB, and a character may take 12 bytes there.
_MAX_BYTES = 2000


def servicer(cls: C) -> C:
    """The class's public methods take only the request."""
    for name, method in list(vars(cls).items()):
        if not name.startswith("_"):
            setattr(cls, name, _wrap(method))
    return cls


def _wrap(method: Callable[..., Any]) -> Callable[..., Any]:
    async def abort(context: Any, error: MeshError) -> None:
        message = error.message.encode(errors="replace")[:_MAX_BYTES].decode(errors="ignore")
        await context.abort(_CODES[error.code], message)

    @wraps(method)
    async def unary(self: object, request: object, context: Any) -> Any:
        try:
            return await method(self, request)
        except MeshError as error:
            await abort(context, error)

    @wraps(method)
    async def streaming(self: object, request: object, context: Any) -> AsyncIterator[Any]:
        responses = method(self, request)
        try:
            async for response in responses:
                yield response
        except MeshError as error:
            await abort(context, error)
        finally:
            await responses.aclose()

    return streaming if inspect.isasyncgenfunction(method) else unary
