"""Saves stores in today's format, for every later version to open.

    python -m tests.durability.stores.make

Run it once, when the format version has gone up. The folders of earlier formats never change.
"""

import base64
import json
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

from mesh.registry.formats import VERSION
from tests.support.durability import backup_of, declared, populate, portable_up
from tests.support.etcd import Etcd


def fill(scratch, url, folder, name):
    with portable_up(scratch, url) as mesh:
        populate(mesh)
        save(folder / f"{name}.objects.json", declared(mesh.client))
        backup = backup_of(mesh.client)
        mesh.stop()
    return backup


def save(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def main():
    folder = Path(__file__).with_name(f"format-{VERSION}")
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, Etcd() as etcd:
        file = Path(scratch, "mesh.db")
        (folder / "backup.jsonl").write_bytes(fill(scratch, f"sqlite://{file}", folder, "sqlite"))
        # Old versions of keys name the host that led, so they go, as in a compaction.
        with closing(sqlite3.connect(file)) as db:
            db.executescript(
                "DELETE FROM versions WHERE ended IS NOT NULL;"
                "UPDATE state SET compacted = revision; VACUUM"
            )
        shutil.copy(file, folder / "sqlite.db")

        fill(Path(scratch, "etcd"), etcd.url("/mesh"), folder, "etcd")
        command = ["etcdctl", f"--endpoints={etcd.endpoint}", "get", "--prefix", "/", "-w", "json"]
        pairs = json.loads(subprocess.check_output(command))["kvs"]
        keys = {decoded(each["key"]): decoded(each["value"]) for each in pairs}
        save(folder / "etcd.keys.json", keys)


def decoded(text):
    return base64.b64decode(text).decode()


if __name__ == "__main__":
    main()
