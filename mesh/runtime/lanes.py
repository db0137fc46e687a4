"""A model's queue of calls, and when they go to the worker threads.

Nothing waits for company: a batch is whatever arrived in the same turn of the event loop, or
while the batch before it ran. A lane holds a thread only while it runs a batch, and never more
threads than its model's concurrency, so a slow model leaves the rest of the pool to the others.
"""

import asyncio
import time
from concurrent.futures import Executor
from typing import Protocol

from mesh.errors import Code, MeshError
from mesh.runtime import batches
from mesh.runtime.model import Model
from mesh.transport.calls import Status

MAX_WAITING = 4096
MAX_WAITING_BYTES = 256 << 20
MAX_BATCH = 128
MAX_BATCH_BYTES = 1 << 20

# A quicker run is mostly Python, which a second thread would only fight for the interpreter.
_QUICK_S = 0.003
# Quick calls that cannot be joined still share the trip to a thread, which costs more than they do.
_QUICK_CALLS_PER_TRIP = 16


class Call(batches.Job, Protocol):
    size_bytes: int

    def finish(self, result: bytes | Status) -> None: ...


class Workers:
    """The threads that all lanes share."""

    def __init__(self, pool: Executor) -> None:
        self.pool = pool
        self.loop = asyncio.get_running_loop()
        self.running = 0
        self.batches = 0
        self.calls = 0


class Lane:
    __slots__ = ("_bytes", "_drained", "_quick", "_running", "_waiting", "_workers", "model")

    def __init__(self, model: Model, workers: Workers) -> None:
        self.model = model
        self._workers = workers
        self._waiting: dict[Call, None] = {}  # in order of arrival
        self._bytes = 0
        self._running = 0
        self._quick = False
        self._drained: asyncio.Future[None] | None = None

    def add(self, call: Call) -> None:
        if not self._waiting:
            self._workers.loop.call_soon(self._start)
        elif len(self._waiting) >= MAX_WAITING or self._bytes >= MAX_WAITING_BYTES:
            message = f"the model's queue is full: {len(self._waiting)} requests are waiting"
            raise MeshError(Code.RESOURCE_EXHAUSTED, message)
        self._waiting[call] = None
        self._bytes += call.size_bytes

    def drop(self, call: Call) -> None:
        if call in self._waiting:
            del self._waiting[call]
            self._bytes -= call.size_bytes

    async def drain(self) -> None:
        """Returns once every call has run. Nothing may be added meanwhile."""
        if self._waiting or self._running:
            self._drained = self._workers.loop.create_future()
            await self._drained

    def _start(self) -> None:
        model, workers = self.model, self._workers
        threads, unjoined = (1, _QUICK_CALLS_PER_TRIP) if self._quick else (model.concurrency, 1)
        while self._waiting and self._running < threads:
            batch = self._take(MAX_BATCH if model.batchable else unjoined)
            self._running += 1
            workers.running += 1
            workers.batches += 1
            workers.calls += len(batch)
            workers.pool.submit(self._run, batch)
        if self._drained and not self._running and not self._drained.done():
            self._drained.set_result(None)

    def _take(self, most: int) -> list[Call]:
        batch: list[Call] = []
        size = 0
        for call in self._waiting:
            if batch and (len(batch) == most or size + call.size_bytes > MAX_BATCH_BYTES):
                break
            batch.append(call)
            size += call.size_bytes
        for call in batch:
            del self._waiting[call]
        self._bytes -= size
        return batch

    def _run(self, batch: list[Call]) -> None:
        began = time.thread_time()
        try:
            batches.run(self.model, batch)
        finally:
            self._workers.loop.call_soon_threadsafe(self._ran, batch, time.thread_time() - began)

    def _ran(self, batch: list[Call], cpu_s: float) -> None:
        self._running -= 1
        self._workers.running -= 1
        runs = 1 if self.model.batchable else len(batch)
        self._quick = self.model.steady and cpu_s / runs < _QUICK_S
        for call in batch:
            call.finish(call.result)
        self._start()
