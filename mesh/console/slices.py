"""Scans that let requests through as they go.

The view changes between slices, so a scan copies the keys first and expects some to be gone.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable


async def slices(keys: Iterable[str], size: int = 4000) -> AsyncIterator[list[str]]:
    copied = list(keys)
    for start in range(0, len(copied), size):
        yield copied[start : start + size]
        await asyncio.sleep(0)


async def select(keys: Iterable[str], keep: Callable[[str], object], size: int = 4000) -> list[str]:
    kept: list[str] = []
    async for part in slices(keys, size):
        kept += filter(keep, part)
    return kept
