"""Stores and backups that earlier versions wrote. `stores/make.py` adds today's."""

import json
import shutil
from pathlib import Path

import pytest

from mesh.registry.formats import VERSION
from tests.support import wait_for
from tests.support.durability import ODD, declared, overwrite, portable_up
from tests.support.mesh import ISVC, Server

FOLDERS = [Path(__file__).parent / "stores" / f"format-{n}" for n in range(1, VERSION + 1)]

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def objects(folder, backend):
    return json.loads((folder / f"{backend}.objects.json").read_text())


def test_stored_stays_stored_across_versions(folder, store_url, tmp_path):
    backend = store_url.partition(":")[0]
    if backend == "sqlite":
        shutil.copy(folder / "sqlite.db", store_url.removeprefix("sqlite://"))
    else:
        keys = json.loads((folder / "etcd.keys.json").read_text())
        overwrite(store_url, {key.removeprefix("/mesh/"): v.encode() for key, v in keys.items()})

    with portable_up(tmp_path, store_url) as mesh:
        expected = objects(folder, backend)
        assert declared(mesh.client) == expected
        assert mesh.metric("mesh_bad_records") == 0

        # The manifests that were applied then mean the same now.
        for each in expected:
            if each["kind"] not in ("Model", "VModel"):
                manager = each["metadata"].get("managedFields", [{"manager": ""}])[0]["manager"]
                assert mesh.client.apply(each, manager=manager)[0].action == "unchanged"
        assert declared(mesh.client) == expected

        paths = {e["metadata"]["name"]: e["spec"]["path"] for e in expected if e["kind"] == "Model"}

        def path_of(name):
            return paths.get(mesh.infer(name).model_name)

        wanted = {"updated": 22, "managed": 15, ODD: 10, "trial": 14, "alias": 16, "auto": 16}
        for name, size in wanted.items():
            wait_for(lambda name=name, size=size: path_of(name) == f"size={size}")
        wait_for(lambda: path_of("canary") == "size=21")
        traffic = mesh.client.get(ISVC, "canary")["status"]["components"]["predictor"]["traffic"]
        assert [each["percent"] for each in traffic] == [30, 70]

        mesh.client.rollback("updated")
        model = mesh.client.get(ISVC, "updated")["spec"]["predictor"]["model"]
        assert model["storage"]["path"] == "size=12"


def test_a_backup_from_any_version_is_restored_whole(folder, tmp_path):
    with Server(tmp_path, store=f"sqlite://{tmp_path}/new.db") as server:
        server.cli("restore", folder / "backup.jsonl")
        assert declared(server.client) == objects(folder, "sqlite")
