"""A mesh that holds some of everything, and ways to look behind a server's back."""

import asyncio
import contextlib
import io
import sys
from pathlib import Path
from unittest import mock

from mesh.proto import management_pb2 as pb
from mesh.store import Delete, Put, open_store
from tests.support import ROOT, wait_for
from tests.support.manifests import experiment, runtime, scripted_service
from tests.support.mesh import ISVC, Up

KINDS = (
    *("ServingRuntime", "ClusterServingRuntime", ISVC, "Predictor"),
    *("Experiment", "Model", "VModel"),
)
ODD = "a/b %2F ü <i>\n"
# A restarted server waits for its predecessor's leases, and then for its pods.
QUICK = {"lease_s": 2, "suspect_s": 0.1}


def portable_runtime(name="scripted", formats=("script",), **options):
    """A scripted runtime whose manifest names no path. It needs `portable_up`."""
    command = ["python", "-m", "tests.support.scripted"]
    container = {"name": "server", "image": "scripted", "command": command}
    return runtime(
        name, formats, containers=[container], storageHelper={"disabled": True}, **options
    )


def portable_up(folder, store):
    Path(folder).mkdir(exist_ok=True)
    env = {"PYTHONPATH": ROOT, "SCRIPTED_LOG": Path(folder) / "scripted.jsonl"}
    return Up(folder, store=store, env=env, tune=QUICK)


def populate(mesh):
    """Every kind, a canary, a history, a manager, and what ModelMesh's clients register."""
    client = mesh.client
    predictor = {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "Predictor",
        "metadata": {"name": "classic", "labels": {"team": "a"}},
        "spec": {"modelType": {"name": "script"}, "storage": {"path": "size=14"}},
    }
    client.delete("ServingRuntime", "mesh-builtin")
    client.apply(
        portable_runtime(),
        portable_runtime("shared", ["other"], kind="ClusterServingRuntime", disabled=True),
        scripted_service("canary", "size=11"),
        scripted_service("updated", "size=12"),
        scripted_service(ODD, annotations={"serving.mesh.dev/pinned": "true"}, maxReplicas=2),
        predictor,
        experiment(
            "trial",
            {"classic": 1, "updated": 0},
            default="classic",
            mirror={"name": ODD, "percent": 5},
        ),
    )
    client.apply(scripted_service("managed", "size=15"), manager="mesh-controller")
    for name in "canary", "updated", ODD, "managed":
        mesh.reaches(name, active="Loaded")
    client.apply(
        scripted_service("canary", "size=21", canaryTrafficPercent=30),
        scripted_service("updated", "size=22"),
    )
    mesh.reaches("canary", target="Loaded")
    mesh.reaches("updated", active="Loaded", target="")

    info = {"type": "mt:script", "path": "size=16", "key": '{"a": 1}'}
    mesh.api.registerModel(pb.RegisterModelRequest(modelId="by-rpc", modelInfo=info))
    mesh.api.setVModel(pb.SetVModelRequest(vModelId="alias", targetModelId="by-rpc", owner="me"))
    mesh.api.setVModel(
        pb.SetVModelRequest(
            vModelId="auto", targetModelId="auto-1", modelInfo=info, autoDeleteTargetModel=True
        )
    )
    wait_for(lambda: mesh.holders("classic", "Predictor"))


def declared(client):
    """Every object, without its status."""
    return [
        {key: value for key, value in each.items() if key != "status"}
        for kind in KINDS
        for each in client.list(kind)
    ]


def backup_of(client):
    client.backup(file := io.BytesIO())
    return file.getvalue()


def overwrite(url, values):
    """Puts bytes under keys, or deletes them for None. SQLite must not be in use."""

    async def write():
        store = await open_store(url)
        ops = [Delete(key) if value is None else Put(key, value) for key, value in values.items()]
        try:
            for start in range(0, len(ops), 100):
                await store.txn([], ops[start : start + 100])
        finally:
            await store.close()

    asyncio.run(write())


@contextlib.contextmanager
def altered():
    """Roles that are created inside run `altered.py`."""
    command = (sys.executable, "-P", Path(__file__).with_name("altered.py"))
    with mock.patch("tests.support.mesh.MESH", command):
        yield
