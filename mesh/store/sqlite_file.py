"""Opens the SQLite file: creates it, or checks that it is ours, sound and not in use."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from mesh.errors import Code, MeshError

APPLICATION_ID = int.from_bytes(b"mesh")
SCHEMA_VERSION = 1

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};

CREATE TABLE state (revision INTEGER NOT NULL, compacted INTEGER NOT NULL);
INSERT INTO state VALUES (1, 0);

-- One row per change. It is the key's value from revision `modified` until revision `ended`.
-- A delete is a row with no value that ends as it begins.
CREATE TABLE versions (
    id INTEGER PRIMARY KEY,
    key BLOB NOT NULL,
    value BLOB,
    created INTEGER NOT NULL,
    modified INTEGER NOT NULL,
    lease INTEGER NOT NULL,
    ended INTEGER
);
CREATE INDEX by_key ON versions (key, ended);
CREATE INDEX by_revision ON versions (modified);
CREATE INDEX by_end ON versions (ended) WHERE ended IS NOT NULL;
CREATE INDEX by_lease ON versions (lease) WHERE lease != 0 AND ended IS NULL;
"""


def connect(path: Path) -> sqlite3.Connection:
    """A connection that holds the file's lock until it is closed or its process dies. Blocks."""
    db = None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _glance(path)
        db = sqlite3.connect(path, timeout=0, isolation_level=None)
        _prepare(db, path)
    except (OSError, sqlite3.Error, MeshError) as error:
        if db:
            db.close()
        raise _explain(error, path) from None
    return db


def _glance(path: Path) -> None:
    """Turns away others' files unopened: even closing a database would fold in its log."""
    if not path.is_file() or not path.stat().st_size:
        return
    # Damage is judged later, since after a crash the file is sound only together with its log.
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db,
    ):
        _check_identity(db, path)


def _prepare(db: sqlite3.Connection, path: Path) -> None:
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
    db.execute("BEGIN EXCLUSIVE")
    db.execute("ROLLBACK")  # the lock stays
    if not _pragma(db, "page_count"):
        db.executescript(f"BEGIN; {_SCHEMA} COMMIT;")
    _check_identity(db, path)
    if _pragma(db, "quick_check(1)") != "ok":
        raise _damaged(path)
    db.execute("PRAGMA journal_mode = WAL")
    db.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")


def _check_identity(db: sqlite3.Connection, path: Path) -> None:
    if _pragma(db, "application_id") != APPLICATION_ID:
        raise _foreign(path)
    if (version := _pragma(db, "user_version")) != SCHEMA_VERSION:
        raise _refused(
            f"{path} has schema version {version}, and this mesh reads {SCHEMA_VERSION}:"
            " use the newer mesh that wrote it"
        )


def _pragma(db: sqlite3.Connection, name: str) -> object:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


def _explain(error: Exception, path: Path) -> MeshError:
    if isinstance(error, MeshError):
        return error
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY:
            return _refused(
                f"{path} is in use by another process: stop that one, or use etcd to share a store"
            )
        case sqlite3.SQLITE_NOTADB:
            return _foreign(path)
        case sqlite3.SQLITE_CORRUPT:
            return _damaged(path)
    return _refused(f"cannot open the store {path}: {error}")


def _foreign(path: Path) -> MeshError:
    return _refused(f"{path} is not a mesh store: choose another path")


def _damaged(path: Path) -> MeshError:
    return MeshError(Code.DATA_LOSS, f"{path} is damaged: move it aside and restore a backup")


def _refused(message: str) -> MeshError:
    return MeshError(Code.FAILED_PRECONDITION, message)
