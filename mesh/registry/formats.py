"""The store's format version, and the migrations that bring an older store up to it.

A migration rewrites keys in order. Each of its transactions also moves a cursor in the format
record and compares that record, so it resumes after a crash, and two servers can run it at once.
Every other write compares the format record too, which stops servers of the old version.
"""

from collections.abc import Callable, Sequence

import msgspec

from mesh.core.records import Format
from mesh.core.tables import FORMAT_KEY
from mesh.errors import Code, MeshError
from mesh.store import Compare, Entry, Op, Put, Store

# Gives the writes for one entry: none for an entry that is already in the new format, or that it
# cannot read, whose bytes must be kept.
Migration = Callable[[Entry], Sequence[Op]]

# The first takes version 1 to version 2, and so on.
MIGRATIONS: tuple[Migration, ...] = ()
VERSION = 1 + len(MIGRATIONS)

# A record is at most about half of what a transaction may carry.
_STEP_ENTRIES = 32
_STEP_BYTES = 256 * 1024


def too_new(version: int, ours: int = VERSION) -> MeshError:
    return MeshError(
        Code.FAILED_PRECONDITION,
        f"the data is in format {version}, and this mesh reads up to format {ours}: "
        "nothing was changed; upgrade mesh",
    )


async def ensure_format(store: Store, migrations: Sequence[Migration] = MIGRATIONS) -> None:
    """Stamps a new store, migrates an older one, and refuses a newer one."""
    ours = 1 + len(migrations)
    while True:
        entry = await store.get(FORMAT_KEY)
        compares = [Compare(FORMAT_KEY, "modified", entry.modified if entry else 0)]
        ops: list[Op] = []
        found = _decode(entry) if entry else None
        if found is None:
            new = Format(ours)
        elif found.version > ours:
            raise too_new(found.version, ours)
        elif found.migrated_to is not None:
            new = await _step(store, found, migrations[found.version - 2], compares, ops)
        elif found.version < ours:
            new = Format(found.version + 1, migrated_to="")
        else:
            return
        await store.txn(compares, [*ops, Put(FORMAT_KEY, msgspec.json.encode(new))])


async def _step(
    store: Store, found: Format, migrate: Migration, compares: list[Compare], ops: list[Op]
) -> Format:
    page = await store.page("", after=found.migrated_to or "", limit=_STEP_ENTRIES)
    size_bytes = 0
    for entry in page.entries:
        if entry.key != FORMAT_KEY and (writes := migrate(entry)):
            compares.append(Compare(entry.key, "modified", entry.modified))
            ops += writes
            size_bytes += len(entry.value)
        if size_bytes > _STEP_BYTES:
            return Format(found.version, entry.key)
    return Format(found.version, page.entries[-1].key if page.more else None)


def _decode(entry: Entry) -> Format:
    try:
        return msgspec.json.decode(entry.value, type=Format)
    except msgspec.DecodeError as error:
        message = f"the store's key {FORMAT_KEY} cannot be read ({error}): restore a backup"
        raise MeshError(Code.DATA_LOSS, message) from None
