"""The built-in model server as a process: its threads, its listener and its signals."""

import asyncio
import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import structlog

from mesh.runtime import memory
from mesh.runtime.lanes import Workers
from mesh.runtime.service import Service
from mesh.runtime.shelf import Shelf
from mesh.transport import Transport

log = structlog.get_logger()

# Threads start on demand. These are how many models may be slow at once without holding up others.
MAX_INFERENCE_THREADS = 256
MAX_LOAD_THREADS = 64
SHUTDOWN_GRACE_S = 2.0


async def serve(
    transport: Transport,
    address: str,
    capacity_bytes: int | None,
    metrics_address: tuple[str, int] | None,
) -> None:
    """Returns after SIGTERM or SIGINT. Threads may then still be inside a model."""
    memory.tune_allocator()
    # A model that is busy in Python costs the others this long at each step of a call.
    sys.setswitchinterval(0.001)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    workers = Workers(ThreadPoolExecutor(MAX_INFERENCE_THREADS, "infer"))
    loaders = ThreadPoolExecutor(MAX_LOAD_THREADS, "load")
    shelf = Shelf(capacity_bytes or memory.default_capacity(), workers, loaders)
    service = Service(shelf)
    if metrics_address:
        from mesh.runtime.metrics import serve_metrics

        log.info("serving metrics", port=serve_metrics(service, workers, *metrics_address))
    gc.freeze()
    listener = await transport.listen(address, service)
    log.info("model server ready", address=listener.address, capacity_bytes=shelf.capacity_bytes)
    await stop.wait()
    await listener.close(SHUTDOWN_GRACE_S)
