"""Keeps the files of unloaded models, within a size limit, so that a reload needs no download.

Files move in when a model is released and move out when it is fetched. No two models ever share
one, and loaded models take no room here. Every move checks that the files are as downloaded, so
a model that writes to them only loses its place. The index is in memory, oldest first.
"""

import uuid
from pathlib import Path

import structlog
from msgspec import Struct, structs

from mesh.errors import MeshError
from mesh.storage import disk, trees
from mesh.storage.source import Listing
from mesh.storage.threads import Stop, in_thread

log = structlog.get_logger()

_BLOCK_BYTES = 4096
_MAX_MODELS = 10_000  # bounds the index when models are tiny


class Download(Struct, frozen=True):
    address: str  # a digest of the storage settings and the path
    listing: Listing
    tree: trees.Tree
    path: Path

    @property
    def cost_bytes(self) -> int:
        sizes = (stamp.size_bytes for stamp in self.tree.files.values())
        return sum(max(size, _BLOCK_BYTES) for size in sizes)


class Cache:
    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._used_bytes = 0  # includes files on their way in or out
        self._kept: dict[str, Download] = {}

    def forget_all(self) -> None:
        self._used_bytes -= sum(kept.cost_bytes for kept in self._kept.values())
        self._kept.clear()

    def listing(self, address: str) -> Listing:
        kept = self._kept.get(address)
        return kept.listing if kept else ()

    async def take(self, address: str, listing: Listing, target: Path) -> trees.Tree | None:
        """Moves the files to `target` if they are here, current and intact."""
        if (kept := self._kept.pop(address, None)) is None:
            return None
        try:
            return await _move(kept, target) if kept.listing == listing else None
        finally:
            await self._drop(kept)

    async def keep(self, download: Download) -> None:
        """Moves the files in, if they can be validated later and room can be made."""
        cost_bytes = download.cost_bytes
        if cost_bytes > self._limit_bytes or not all(blob.version for blob in download.listing):
            return
        if older := self._kept.pop(download.address, None):
            await self._drop(older)
        while self._used_bytes + cost_bytes > self._limit_bytes or len(self._kept) >= _MAX_MODELS:
            if not self._kept:
                return
            await self._drop(self._kept.pop(next(iter(self._kept))))

        # The leading "." keeps these apart from models, should the two folders be the same.
        kept = structs.replace(download, path=self._folder / f".{uuid.uuid4().hex}" / "model")
        self._used_bytes += cost_bytes
        tree = None
        try:
            await in_thread(lambda: disk.claim(kept.path.parent))
            tree = await _move(download, kept.path)
        except OSError as error:
            log.warning("cannot use the storage cache", cause=str(error))
        finally:
            if tree and download.address not in self._kept:
                self._kept[download.address] = structs.replace(kept, tree=tree)
            else:
                await self._drop(kept)

    async def _drop(self, kept: Download) -> None:
        try:
            await in_thread(lambda: disk.discard(kept.path.parent))
        except OSError as error:
            log.warning("cannot remove cached files", cause=str(error))
        finally:
            self._used_bytes -= kept.cost_bytes


async def _move(download: Download, target: Path) -> trees.Tree | None:
    stop = Stop()
    try:
        tree = await in_thread(lambda: trees.move(download.tree, download.path, target, stop), stop)
        cause = "they were written to"
    except (OSError, MeshError) as error:
        tree, cause = None, str(error)
    if tree is None:
        log.info("a model's files cannot be reused", path=str(download.path), cause=cause)
    return tree
