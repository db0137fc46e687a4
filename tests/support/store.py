"""Shorthand for tests of the stores."""

import asyncio

from mesh.store import Put, Unavailable
from tests.support import until


async def put(store, key, value=b"", lease=0):
    """Returns the write's revision."""
    return (await store.txn([], [Put(key, value, lease)])).revision


async def now(store):
    return (await store.page("", limit=1)).revision


async def everything(store, prefix="", revision=0, limit=1000):
    page = await store.page(prefix, revision=revision, limit=limit)
    entries = list(page.entries)
    while page.more:
        page = await store.page(prefix, after=entries[-1].key, revision=page.revision, limit=limit)
        entries += page.entries
    return entries


async def take(watch, count):
    """The changes in the next batches, until there are at least `count`."""
    changes = []
    async with asyncio.timeout(60):
        while len(changes) < count:
            changes += (await anext(watch)).changes
    return changes


async def eventually(call):
    """The result of `call`, once the store is available."""

    async def attempt():
        try:
            return [await call()]
        except Unavailable:
            return None

    return (await until(attempt))[0]


def names(changes):
    return [change.key for change in changes]
