"""Everything declared, as one file.

The file is JSON lines: a header, one line per key, and a trailer with the SHA-256 of all before
it. Values are kept byte for byte, unreadable ones too.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mesh.core import declare, vmodels
from mesh.core.draft import Draft
from mesh.core.records import Mark, Model, Record, Resource, Urgency, VModel
from mesh.core.tables import FORMAT_KEY, Table
from mesh.core.view import View
from mesh.errors import Code, MeshError
from mesh.registry.formats import MIGRATIONS, VERSION, too_new
from mesh.registry.mirror import pages
from mesh.registry.registry import Registry
from mesh.resources.specs import DEFAULT
from mesh.store import Compare, Delete, Entry, Put, Store

RESTORING = "restoring"  # the mark that is there from a restore's first write to its last

UNFINISHED = "a restore has begun and not finished: if it stopped, run `mesh restore` again"

# In the order of restoring: nothing comes before what it refers to.
_TABLES = ("runtimes", "clusterruntimes", "models", "vmodels", "services", "experiments")
_BATCH = 32


class _Header(Struct, tag="mesh-backup"):
    format: int
    revision: int


class _Line(Struct, tag="record", omit_defaults=True):
    key: str
    text: str = ""
    binary: bytes = b""


class _Trailer(Struct, tag="end"):
    sha256: str


_decode = msgspec.json.Decoder(_Header | _Line | _Trailer).decode


async def write_backup(store: Store) -> AsyncIterator[bytes]:
    revision = (await store.page(FORMAT_KEY)).revision
    header = msgspec.json.encode(_Header(VERSION, revision)) + b"\n"
    digest = hashlib.sha256(header)
    yield header
    for table in _TABLES:
        async for page in pages(store, f"{table}/", revision):
            chunk = msgspec.json.Encoder().encode_lines(map(_line, page.entries))
            digest.update(chunk)
            yield chunk
    yield msgspec.json.encode(_Trailer(digest.hexdigest())) + b"\n"


def _line(entry: Entry) -> _Line:
    try:
        return _Line(entry.key, text=entry.value.decode())
    except UnicodeDecodeError:
        return _Line(entry.key, binary=entry.value)


def read_backup(data: bytes) -> dict[str, bytes]:
    """Checks the whole file, and returns its keys in today's format."""
    body, _, last = data.replace(b"\r\n", b"\n").rstrip(b"\n").rpartition(b"\n")
    try:
        header, *lines, trailer = map(_decode, [*body.split(b"\n"), last])
    except (msgspec.DecodeError, UnicodeError):
        raise _damaged("it is not a mesh backup, or is cut short") from None
    if not isinstance(header, _Header) or not isinstance(trailer, _Trailer):
        raise _damaged("it is cut short")
    if trailer.sha256 != hashlib.sha256(body + b"\n").hexdigest():
        raise _damaged("its checksum does not match")
    if header.format > VERSION:
        raise too_new(header.format)
    values = {
        each.key: each.binary or each.text.encode() for each in lines if isinstance(each, _Line)
    }
    for migrate in MIGRATIONS[header.format - 1 :]:
        for op in [op for key in sorted(values) for op in migrate(Entry(key, values[key], 1, 1))]:
            if isinstance(op, Put):
                values[op.key] = op.value
            elif isinstance(op, Delete):
                values.pop(op.key, None)
    return values


def _damaged(cause: str) -> MeshError:
    return MeshError(Code.INVALID_ARGUMENT, f"nothing was restored from this file: {cause}")


async def restore(registry: Registry, data: bytes) -> tuple[int, int]:
    """Adds what the store lacks, so that running it again resumes. Returns (written, unchanged)."""
    values = await asyncio.to_thread(read_backup, data)
    saved, view = View(), registry.view
    await asyncio.to_thread(saved.apply, (Entry(key, value, 1, 1) for key, value in values.items()))
    await registry.sync()
    if clashes := await asyncio.to_thread(lambda: list(islice(_clashes(saved, view), 5))):
        message = f"nothing was restored: the store has a different {', '.join(clashes)}"
        raise MeshError(Code.ALREADY_EXISTS, f"{message}; delete that, or use an empty store")

    await registry.change(lambda draft: draft.put(view.marks, RESTORING, Mark()))
    written = 0
    for name in _TABLES:
        table = saved.tables[name]
        ids = list(table.rows)
        while batch := [ids.pop() for _ in range(min(len(ids), _batch_size(table, ids)))]:
            written += await registry.change(partial(_add, saved, name, batch))
        for key in map(table.key, table.bad):
            absent = [Compare(key, "created", 0)]
            written += (await registry.store.txn(absent, [Put(key, values[key])])).succeeded
    await registry.change(lambda draft: draft.delete(view.marks, RESTORING))
    return written, len(values) - written


def _batch_size(table: Table[str, Any], ids: list[str]) -> int:
    small = len(msgspec.json.encode([table.get(id) for id in ids[-_BATCH:]])) < 512 * 1024
    return _BATCH if small else 1


def _add(saved: View, name: str, ids: list[str], draft: Draft) -> int:
    view, table = draft.view, draft.view.tables[name]
    missing = [id for id in ids if id not in table]
    for id in missing:
        record = saved.tables[name].rows[id].value
        if isinstance(record, Model) and id in saved.referents:
            record = replace(record, demand=Urgency.BACKGROUND)
        draft.put(table, id, record)
        if table in (view.runtimes, view.cluster_runtimes):
            declare.sync_constraints(draft, id)
    return len(missing)


def _clashes(saved: View, view: View) -> Iterator[str]:
    for name in _TABLES:
        for id, row in saved.tables[name].rows.items():
            found = view.tables[name].get(id)
            if found and not _same(row.value, found):
                yield f"{name}/{id}"
    yield from (f"vmodels/{id}" for id in saved.experiments.rows if id in view.vmodels)
    yield from (f"experiments/{id}" for id in saved.vmodels.rows if id in view.experiments)
    for default, spec in saved.splits.items():
        if default and (rival := view.splits.get(default)) and rival.name != spec.name:
            yield f"experiments/{rival.name}"


def _same(saved: Record, found: Record) -> bool:
    """Leaves out what the mesh itself may have changed since an interrupted restore."""
    if isinstance(saved, Model) and isinstance(found, Model):
        return vmodels.same_model(saved, found)
    if isinstance(saved, VModel) and isinstance(found, VModel):
        return (saved.target, saved.owner) == (found.target, found.owner)
    assert isinstance(saved, Resource) and isinstance(found, Resource)
    return saved.manifest == found.manifest or all(
        DEFAULT in each.decoded()["metadata"].get("annotations", {}) for each in (saved, found)
    )
