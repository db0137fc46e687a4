"""`mesh backup` and `mesh restore`."""

import hashlib
import io
import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh.errors import Code, MeshError
from mesh.proto import management_pb2 as pb
from tests.support import wait_for
from tests.support.durability import (
    altered,
    backup_of,
    declared,
    populate,
    portable_runtime,
    portable_up,
)
from tests.support.manifests import experiment, runtime, scripted_service
from tests.support.mesh import ISVC, Server


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    """The objects of a mesh on SQLite, and the file that it saved."""
    folder = tmp_path_factory.mktemp("laptop")
    with portable_up(folder, None) as mesh:
        populate(mesh)
        mesh.client.apply(*(runtime(f"off-{n}", disabled=True) for n in range(40)))
        mesh.cli("backup", folder / "backup")
        return declared(mesh.client), folder / "backup"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    with Server(folder, store=f"sqlite://{folder}/mesh.db") as server:
        yield server


@pytest.fixture
def empty(shared):
    yield shared
    for each in sorted(declared(shared.client), key=lambda each: each["kind"] == "Model"):
        shared.client.delete(each["kind"], each["metadata"]["name"])


def restore(server, data):
    return server.client.restore(io.BytesIO(data))


def revision(server):
    return json.loads(backup_of(server.client).splitlines()[0])["revision"]


def signed(*lines):
    body = b"".join(line + b"\n" for line in lines)
    return body + json.dumps({"type": "end", "sha256": hashlib.sha256(body).hexdigest()}).encode()


def test_stored_stays_stored_when_a_laptops_mesh_moves(laptop, store_url, tmp_path):
    objects, file = laptop
    assert file.stat().st_mode & 0o077 == 0
    with portable_up(tmp_path, store_url) as mesh:
        mesh.client.delete("ServingRuntime", "mesh-builtin")
        assert f"{len(objects)} written, 0 already there" in mesh.cli("restore", file).stdout
        assert declared(mesh.client) == objects
        for name in "updated", "trial", "alias", "by-rpc":
            assert mesh.infer(name).model_name
        mesh.reaches("canary", active="Loaded", target="Loaded")
        assert restore(mesh, file.read_bytes()).unchanged == len(objects)

        # What only the records know came too: the history, and which models go with their vmodel.
        mesh.client.rollback("updated")
        mesh.client.delete("VModel", "auto")
        mesh.client.delete("VModel", "alias")
        models = {each["metadata"]["name"] for each in mesh.client.list("Model")}
        assert models & {"auto-1", "by-rpc"} == {"by-rpc"}


def test_a_damaged_file_changes_nothing(laptop, empty):
    data, seeded = laptop[1].read_bytes(), random.Random(1)
    header, *lines, _ = data.splitlines()
    ends = [at + 1 for at in range(len(data) - 1) if data[at] == ord("\n")]
    damaged = [data[:cut] for cut in [0, *ends, *seeded.sample(range(len(data) - 1), 20), -2]]
    damaged += [
        data.replace(b"size=22", b"size=23"),
        data.replace(lines[3] + b"\n", b""),
        data + data,
        b"[" * 100_000,
        b"\xff\xfe\x00",
        signed(header.replace(b'"format":', b'"format":-'), *lines),
        signed(header, *lines, b'{"type":"record","key":"format/current","text":"{}"}'),
        signed(header, *lines, b'{"type":"record","key":"models/x","text":"%s"}' % (b"x" * 2**21)),
    ]
    wait_for(lambda: empty.events("leading"))
    before = revision(empty)
    for each in damaged:
        with pytest.raises(MeshError, match="nothing was restored from this file") as refusal:
            restore(empty, each)
        assert refusal.value.code is Code.INVALID_ARGUMENT
    assert revision(empty) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_passed_through_windows_is_restored(laptop, empty, encoding):
    restore(empty, laptop[1].read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert declared(empty.client) == laptop[0]


@pytest.mark.parametrize(
    ("rival", "key"),
    [
        (scripted_service("updated", "size=99"), "vmodels/updated"),
        (scripted_service("trial"), "vmodels/trial"),
        (experiment("alias", {"a": 1}), "experiments/alias"),
        (experiment("rival", {"classic": 1}, default="classic"), "experiments/rival"),
    ],
)
def test_a_clash_with_the_store_is_named_and_changes_nothing(laptop, empty, rival, key):
    empty.client.apply(rival)
    before = declared(empty.client)
    with pytest.raises(MeshError, match=f"nothing was restored.*{key}"):
        restore(empty, laptop[1].read_bytes())
    assert declared(empty.client) == before


def test_an_edit_to_the_built_in_runtime_replaces_an_untouched_one(empty):
    stock = runtime("mesh-builtin", annotations={"serving.mesh.dev/default": "true"})
    empty.client.apply(stock)
    untouched = backup_of(empty.client)
    empty.client.apply(stock | {"spec": stock["spec"] | {"replicas": 3}})
    edited = backup_of(empty.client)
    with pytest.raises(MeshError, match="runtimes/mesh-builtin"):
        restore(empty, untouched)

    empty.client.delete("ServingRuntime", "mesh-builtin")
    stock["spec"]["supportedModelFormats"] = [{"name": "onnx"}]
    empty.client.apply(stock)
    assert restore(empty, untouched).unchanged == 1
    assert restore(empty, edited).written == 1
    assert empty.client.get("ServingRuntime", "mesh-builtin")["spec"]["replicas"] == 3


@pytest.mark.slow
def test_stored_stays_stored_when_a_restore_is_killed_and_resumed(laptop, store_url, tmp_path):
    objects, file = laptop
    with altered(), Server(tmp_path, store=store_url, env={"KILL_AT": "6,0.001"}) as server:
        wait_for(lambda: server.events("leading"))
        with pytest.raises(MeshError):
            restore(server, file.read_bytes())
        assert server.wait() == -signal.SIGKILL

    with Server(tmp_path, store=store_url) as server:
        so_far = len(declared(server.client))
        assert 0 < so_far < len(objects)
        assert "run `mesh restore` again" in server.log
        assert server.metric("mesh_restore_unfinished") == 1
        assert "RestoreUnfinished" in [each.reason for each in server.client.events()]
        name = server.client.list("ServingRuntime")[0]["metadata"]["name"]
        assert "mesh restore" in " ".join(server.client.describe("ServingRuntime", name).advice)

        result = restore(server, file.read_bytes())
        assert (result.written, result.unchanged) == (len(objects) - so_far, so_far)
        assert declared(server.client) == objects
        assert server.metric("mesh_restore_unfinished") == 0


@pytest.mark.slow
def test_restoring_again_does_not_revive_the_model_that_a_rollout_freed(tmp_path):
    with portable_up(tmp_path, None) as mesh:
        mesh.client.apply(portable_runtime(), scripted_service("a"))
        mesh.ready("a")
        mesh.client.apply(scripted_service("a", f"gate={tmp_path}/go"))
        midway = backup_of(mesh.client)
        (tmp_path / "go").touch()
        mesh.reaches("a", target="")
        assert restore(mesh, midway).written == 0
        assert len(mesh.client.list("Model")) == 1


@pytest.mark.slow
def test_a_backup_is_of_one_moment_whatever_is_being_written(store_url, tmp_path):
    with Server(tmp_path, store=store_url) as server, ThreadPoolExecutor(3) as pool:
        done, seen = threading.Event(), set()

        def churn(name):
            for count in range(10**9):
                server.client.apply(scripted_service(name, str(count)))
                if count % 3 == 0:
                    server.client.delete(ISVC, name)
                if done.is_set():
                    return

        def one_more_is_consistent():
            header, *lines, _ = map(json.loads, backup_of(server.client).splitlines())
            tables = {"services": {}, "vmodels": {}, "models": {}}
            for line in lines:
                table, _, name = line["key"].partition("/")
                tables[table][name] = json.loads(line["text"])
            paths = {
                name: each["manifest"]["spec"]["predictor"]["model"]["storage"]["path"]
                for name, each in tables["services"].items()
            }
            models, vmodels = tables["models"], tables["vmodels"]
            assert {name: models.pop(v["target"])["path"] for name, v in vmodels.items()} == paths
            assert list(models) == ["by-rpc"]
            seen.add(header["revision"])
            return len(seen) > 25

        server.api.registerModel(pb.RegisterModelRequest(modelId="by-rpc", modelInfo={"type": "t"}))
        writers = [pool.submit(churn, name) for name in "abc"]
        try:
            wait_for(one_more_is_consistent)
        finally:
            done.set()
        for each in writers:
            each.result()
