"""Runs disk work off the event loop, without letting it outlive its caller."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from mesh.errors import Code, MeshError

T = TypeVar("T")

# The loop's own pool is small, and a few large archives would hold up everything else in it.
_POOL = ThreadPoolExecutor(32, thread_name_prefix="storage")


class Stop(threading.Event):
    """Tells long work in a thread that its caller has gone."""

    def check(self) -> None:
        if self.is_set():
            raise MeshError(Code.CANCELLED, "the fetch was cancelled")


async def in_thread(work: Callable[[], T], stop: Stop | None = None) -> T:
    """If cancelled, waits for `work` to end, so that no file appears after the clean-up."""
    future = asyncio.get_running_loop().run_in_executor(_POOL, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if stop is not None:
            stop.set()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # nobody is left to hear of it
        raise
