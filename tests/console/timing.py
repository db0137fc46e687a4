"""Times the console's feeds on 100,000 models: python -m tests.console.timing"""

import asyncio
import gc
import time
from statistics import median

import msgspec

from mesh.api.history import History
from mesh.console.listing import Query, listing
from mesh.console.overview import overview
from tests.support.console import filled


async def measure(work):
    """CPU time in all, and the longest stretch of it in which nothing else could run."""
    task, stretches = asyncio.create_task(work), []
    while not task.done():
        started = time.thread_time()
        await asyncio.sleep(0)
        stretches.append((time.thread_time() - started) * 1000)
    return sum(stretches), max(stretches), len(msgspec.json.encode(task.result())) / 1000


async def main():
    view = filled(100_000, pods=10)
    gc.freeze()  # as a server does
    for name, work in {
        "overview": lambda: overview(view, History(view)),
        "page of services": lambda: listing(view, Query(after="s-050000")),
        "page of models": lambda: listing(view, Query("models")),
        "search": lambda: listing(view, Query(search="4242")),
        "needs attention": lambda: listing(view, Query(troubled=True)),
    }.items():
        totals, stretches, sizes = zip(*[await measure(work()) for _ in range(5)], strict=True)
        times = f"{median(totals):5.0f} ms, at most {max(stretches):.0f} at once"
        print(f"{name:18}{times}, {sizes[0]:.0f} kB")


if __name__ == "__main__":
    asyncio.run(main())
