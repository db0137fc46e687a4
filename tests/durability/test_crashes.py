"""`kill -9` in the middle of writes, and restarts."""

import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from mesh.errors import Code, MeshError
from mesh.proto import management_pb2 as pb
from tests.support.durability import QUICK, declared, portable_runtime, portable_up
from tests.support.manifests import experiment, runtime, scripted_service
from tests.support.mesh import ISVC, Server, stored

# How each kind is written with a version in it, and where that shows.
MAKE = {
    ISVC: lambda name, n: scripted_service(name, str(n)),
    "Experiment": lambda name, n: experiment(name, {"a": n}),
    "ServingRuntime": lambda name, n: runtime(name, [str(n)]),
}
VERSION = {
    ISVC: lambda spec: spec["predictor"]["model"]["storage"]["path"],
    "Experiment": lambda spec: spec["candidates"][0]["weight"],
    "ServingRuntime": lambda spec: spec["supportedModelFormats"][0]["name"],
    "VModel": lambda spec: spec["targetModelId"].rpartition("@")[2],
}


class Writer:
    """Writes and deletes a few objects of one kind, and knows what each may be after a crash."""

    def __init__(self, kind, seed):
        self.kind, self.random, self.versions = kind, random.Random(seed), itertools.count(1)
        self.possible = {f"{kind.lower()}-{n}": {None} for n in range(4)}

    def run(self, server, acknowledged):
        with contextlib.suppress(grpc.RpcError):
            while True:
                name = self.random.choice(list(self.possible))
                version = next(self.versions) if self.random.random() < 0.6 else None
                self.possible[name].add(version)
                try:
                    self.write(server, name, version)
                except MeshError as error:
                    assert error.code in (Code.UNAVAILABLE, Code.CANCELLED, Code.UNKNOWN)
                    return
                self.possible[name] = {version}
                acknowledged.release()

    def write(self, server, name, version):
        if version is None:
            server.client.delete(self.kind, name)
        elif self.kind == "VModel":
            request = pb.SetVModelRequest(
                vModelId=name,
                targetModelId=f"{name}@{version}",
                modelInfo={"type": "t"},
                autoDeleteTargetModel=True,
            )
            server.api.setVModel(request)
        else:
            server.client.apply(MAKE[self.kind](name, version))

    def check(self, server):
        specs = {each["metadata"]["name"]: each["spec"] for each in server.client.list(self.kind)}
        for name, possible in self.possible.items():
            found = int(VERSION[self.kind](specs[name])) if name in specs else None
            assert found in possible, name
            self.possible[name] = {found}


def check_nothing_is_half_written(server):
    def names(kind):
        return {each["metadata"]["name"] for each in server.client.list(kind)}

    vmodels = server.client.list("VModel")
    owned = {each["metadata"]["name"] for each in vmodels if each["spec"]["owner"]}
    assert owned == names(ISVC)
    held = {each["spec"][key] for each in vmodels for key in ("activeModelId", "targetModelId")}
    assert held == names("Model")
    for each in server.client.list("ServingRuntime"):
        assert each["status"]["conditions"][0]["reason"] != "BadRecord"


@pytest.mark.parametrize("kills", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_stored_stays_stored_and_deleted_stays_deleted_under_kill_9(store_url, tmp_path, kills):
    seeded = random.Random(kills)
    writers = [Writer(kind, seeded.random()) for kind in VERSION]
    with Server(tmp_path, store=store_url, tune=QUICK) as server, ThreadPoolExecutor(4) as pool:
        for _ in range(kills):
            acknowledged = threading.Semaphore(0)
            running = [pool.submit(writer.run, server, acknowledged) for writer in writers]
            try:
                for _ in range(seeded.randrange(10, 60)):
                    assert acknowledged.acquire(timeout=60)
                time.sleep(seeded.uniform(0, 0.005))  # anywhere within a commit
            finally:
                server.kill()
            for each in running:
                each.result()
            server.start()
            for writer in writers:
                writer.check(server)
            check_nothing_is_half_written(server)


def test_deleted_stays_deleted_when_everything_restarts(store_url, tmp_path):
    with portable_up(tmp_path, store_url) as mesh:
        client = mesh.client
        client.apply(portable_runtime(), *map(scripted_service, ["kept", "other", "gone"]))
        client.apply(experiment("trial", {"kept": 0, "other": 1}, default="kept"))
        for name in "kept", "other", "gone":
            mesh.reaches(name, active="Loaded")
        assert mesh.infer("kept").model_name.startswith("other")
        doomed = {"Experiment": "trial", ISVC: "gone", "ServingRuntime": "mesh-builtin"}
        assert all(client.delete(*each) for each in doomed.items())
        before = declared(client)

        mesh.kill()
        mesh.start()
        assert declared(mesh.client) == before
        assert mesh.infer("kept").model_name.startswith("kept")
        for name in "trial", "gone":
            assert mesh.rest(f"/v2/models/{name}/ready")[0] == 404
    assert not [key for key in stored(store_url) if "trial" in key or "gone" in key]
