"""Between our callbacks and grpcio's coroutines: queued messages, and metadata."""

import asyncio
import base64
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable

from mesh.transport import wire
from mesh.transport.calls import Metadata

CONGESTED_BYTES = 256 * 1024
_OVERHEAD_BYTES = 64  # so that empty messages count too

GrpcMetadata = tuple[tuple[str, str | bytes], ...]


def options(limit: int) -> list[tuple[str, int | str]]:
    return [
        ("grpc.max_receive_message_length", limit),
        ("grpc.max_metadata_size", wire.MAX_HEADER_BYTES),
        ("grpc.absolute_max_metadata_size", wire.MAX_HEADER_BYTES),
        # Probing would grow the windows, and so what a held call keeps, to gigabytes.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", CONGESTED_BYTES),
    ]


def to_grpc(metadata: Metadata) -> GrpcMetadata:
    return tuple(
        (name, base64.b64decode(value + "==") if name.endswith("-bin") else value)
        for name, value in wire.sendable(metadata)
    )


def from_grpc(metadata: Iterable[tuple[str, str | bytes]] | None) -> Metadata:
    return tuple(
        (name, value if isinstance(value, str) else base64.b64encode(value).decode().rstrip("="))
        for name, value in metadata or ()
        if name not in wire.TRANSPORT_HEADERS
    )


class Outbox:
    """Messages on their way to grpcio, which takes one at a time."""

    def __init__(self, hold: Callable[[bool], None]) -> None:
        self.ended = False
        self._hold = hold
        self._held = False
        self._messages: deque[bytes] = deque()
        self._bytes = 0
        self._changed = asyncio.Event()

    def put(self, message: bytes) -> None:
        if self.ended:
            return
        self._messages.append(message)
        self._bytes += len(message) + _OVERHEAD_BYTES
        self._changed.set()
        if self._bytes > CONGESTED_BYTES and not self._held:
            self._held = True
            self._hold(True)

    def end(self) -> None:
        self.ended = True
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._messages or not self.ended:
            if not self._messages:
                self._changed.clear()
                await self._changed.wait()
                continue
            message = self._messages.popleft()
            yield message
            self._bytes -= len(message) + _OVERHEAD_BYTES
            if self._held and self._bytes <= CONGESTED_BYTES // 2:
                self._held = False
                self._hold(False)


class Gate:
    """Stops a reader while its call is held."""

    def __init__(self) -> None:
        self._open = asyncio.Event()
        self._open.set()

    def hold(self, held: bool) -> None:
        (self._open.clear if held else self._open.set)()

    async def passed(self) -> None:
        while not self._open.is_set():
            await self._open.wait()
