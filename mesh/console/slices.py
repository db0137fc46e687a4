"""Scans that let requests through as they go.

The view changes between slices, so a scan works on a copy, and some of what it finds may be gone.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


async def slices(items: Iterable[T], size: int = 4000) -> AsyncIterator[list[T]]:
    copied = list(items)
    for start in range(0, len(copied), size):
        yield copied[start : start + size]
        await asyncio.sleep(0)


async def item_slices(mapping: Mapping[str, T]) -> AsyncIterator[Iterable[tuple[str, T]]]:
    """Copying `items()` would make a tuple for each, and looking keys up is slower still."""
    keys, start = list(mapping), 0
    async for values in slices(mapping.values()):
        yield zip(keys[start : start + len(values)], values, strict=True)
        start += len(values)


async def select(keys: Iterable[str], keep: Callable[[str], object], size: int = 4000) -> list[str]:
    kept: list[str] = []
    async for part in slices(keys, size):
        kept += filter(keep, part)
    return kept
