"""Copies listed blobs to disk: several at a time, in bounded memory, with retries."""

import asyncio
import os
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog

from mesh.errors import Code, MeshError
from mesh.storage.disk import require_room
from mesh.storage.names import inner_path
from mesh.storage.settings import CHUNK_BYTES
from mesh.storage.source import Blob, Listing, Source
from mesh.storage.threads import in_thread

T = TypeVar("T")
log = structlog.get_logger()

STREAMS = 8  # for each model
PART_BYTES = 32 << 20
BACKOFF_S = (0.2, 0.5, 1.0, 2.0)


async def retrying(code: Code, attempt: Callable[[], Awaitable[T]]) -> T:
    for delay_s in BACKOFF_S:
        try:
            return await attempt()
        except MeshError as error:
            if error.code is not code:
                raise
            log.info("retrying a download", cause=error.message)
        await asyncio.sleep(delay_s * random.uniform(0.5, 1))
    return await attempt()


async def download(source: Source, listing: Listing, target: Path) -> None:
    """`target` becomes a file or a folder. After a failure the caller removes it."""
    size_bytes = sum(blob.size_bytes or 0 for blob in listing)
    await in_thread(lambda: require_room(target.parent, size_bytes))
    parts = _parts(source, listing)

    async def stream() -> None:
        for blob, part in parts:
            path = target / inner_path(blob.name)
            await retrying(Code.UNAVAILABLE, partial(_copy, source, blob, part, path))

    # Not a TaskGroup: before Python 3.13, a failure in one can swallow a cancellation.
    streams = [asyncio.create_task(stream()) for _ in range(STREAMS)]
    try:
        await asyncio.gather(*streams)
    finally:
        for task in streams:
            task.cancel()
        await asyncio.gather(*streams, return_exceptions=True)


def _parts(source: Source, listing: Listing) -> Iterator[tuple[Blob, range | None]]:
    for blob in listing:
        size = blob.size_bytes or 0
        if source.ranged and blob.version and size > PART_BYTES:
            for start in range(0, size, PART_BYTES):
                yield blob, range(start, min(start + PART_BYTES, size))
        else:
            yield blob, None


async def _copy(source: Source, blob: Blob, part: range | None, path: Path) -> None:
    start, expected = (part.start, len(part)) if part else (0, blob.size_bytes)
    written, buffer = 0, bytearray()

    async def flush() -> None:
        nonlocal written
        afresh = part is None and written == 0  # an earlier attempt may have written more
        await in_thread(lambda: _write(path, start + written, buffer, afresh))
        written += len(buffer)
        buffer.clear()

    async with aclosing(source.read(blob, part)) as chunks:
        async for chunk in chunks:
            buffer += chunk
            if len(buffer) >= CHUNK_BYTES:
                await flush()
    await flush()
    if expected not in (None, written):
        raise MeshError(
            Code.UNAVAILABLE, f"{source.describe(blob.key)} sent {written} of {expected} bytes"
        )


def _write(path: Path, offset: int, data: bytearray, afresh: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    require_room(path.parent, len(data))
    flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if afresh else 0)
    with os.fdopen(os.open(path, flags, 0o644), "wb") as file:
        file.seek(offset)
        file.write(data)
