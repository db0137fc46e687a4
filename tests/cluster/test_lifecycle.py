"""Runtimes, services and pods come and go in every order. Separate processes, on etcd."""

import subprocess
import sys

import pytest

from tests.support import models, wait_for
from tests.support.manifests import runtime, scripted_runtime, scripted_service, service
from tests.support.mesh import ISVC


@pytest.fixture
def server(cluster):
    return cluster.server()


def test_a_second_runtime_is_unhealthy_at_once_and_loads_when_its_pod_is_ready(cluster, server):
    server.client.apply(scripted_runtime())
    cluster.pod().ready()
    iris = models.iris(cluster.folder / "iris/model.joblib")
    server.client.apply(runtime("second"))
    server.client.apply(service("iris", cluster.folder / "iris", runtime="second"))
    assert server.status("iris")["reason"] == "RuntimeUnhealthy"

    cluster.pod("second", builtin=True)
    server.ready("iris")
    answer = server.infer("iris", models.IRIS_ROWS).outputs[0].contents.int64_contents
    assert list(answer) == list(iris.predict(models.IRIS_ROWS))


def test_deleting_the_last_runtime_and_then_its_service_leaves_nothing(cluster, server):
    server.client.apply(scripted_runtime(), scripted_service("doomed"))
    pod = cluster.pod()
    server.ready("doomed")
    server.client.delete("ServingRuntime", "scripted")
    pod.kill()
    server.client.delete(ISVC, "doomed")
    assert cluster.keys_naming("doomed") == []

    server.client.apply(scripted_runtime(), scripted_service("witness"))
    cluster.pod()
    server.ready("witness")
    assert len(cluster.script("load", "doomed")) == 1


@pytest.mark.parametrize("state", ["failed", "loading", "killed"])
def test_a_service_deleted_in_trouble_and_applied_again_loads_afresh(cluster, server, state):
    broken, gate = cluster.folder / "broken", cluster.folder / "gate"
    (broken if state == "failed" else cluster.folder / "other").touch()
    if state != "loading":
        gate.touch()
    manifest = scripted_service("model", f"fail={broken},gate={gate}")
    server.client.apply(scripted_runtime(), manifest)
    pod = cluster.pod(tune={"retry_s": 600})
    wait_for(lambda: cluster.script("load"))
    server.reaches(
        "model", active={"failed": "FailedToLoad", "loading": "Loading"}.get(state, "Loaded")
    )
    if state == "killed":
        pod.model_server.kill()

    assert server.client.delete(ISVC, "model")
    assert cluster.keys_naming("model__") == []
    broken.unlink(missing_ok=True)
    server.client.apply(manifest)
    if state == "killed":
        pod.model_server.start()
    wait_for(lambda: len(cluster.script("load")) == 2)
    gate.touch()
    server.ready("model")
    assert server.infer("model").model_name.startswith("model__isvc-")


def test_models_of_a_deleted_runtime_move_or_say_why_they_cannot(cluster, server):
    server.client.apply(scripted_runtime("old", [{"name": "script", "priority": 2}]))
    server.client.apply(scripted_runtime("new"))
    server.client.apply(scripted_service("mobile"), scripted_service("bound", runtime="old"))
    old, new = cluster.pod("old"), cluster.pod("new")
    server.ready("mobile"), server.ready("bound"), new.ready()
    assert server.holders("mobile") == [old.id]

    assert server.client.delete("ServingRuntime", "old")
    wait_for(lambda: server.holders("mobile") == [new.id])
    server.reaches("bound", active="FailedToLoad", reason="RuntimeNotRecognized")
    assert "no runtime is named old; there are: new" in server.client.describe(ISVC, "bound").advice
    assert server.client.delete(ISVC, "mobile") and server.client.delete(ISVC, "bound")
    assert cluster.keys_naming("__isvc") == []
    wait_for(lambda: len(cluster.script("unload")) == 3)


def test_a_service_settles_after_losing_a_pod_gaining_one_and_an_abandoned_rollout(cluster, server):
    settled = {"transition": "UpToDate", "target": ""}
    server.client.apply(scripted_runtime(), scripted_service("model"))
    first = cluster.pod()
    server.ready("model")

    first.kill()
    server.reaches("model", active="Pending", reason="RuntimeUnhealthy", **settled)
    cluster.pod()
    server.reaches("model", active="Loaded", **settled)
    cluster.pod().ready()
    server.reaches("model", active="Loaded", totalCopies=1, **settled)

    server.client.apply(scripted_service("model", "load=3600"))
    wait_for(lambda: len(cluster.script("load")) == 3)
    assert server.status("model")["transition"] == "InProgress"
    server.client.apply(scripted_service("model"))
    server.reaches("model", active="Loaded", totalCopies=1, **settled)
    wait_for(lambda: cluster.script("unload"))
    assert len(server.client.list("Model")) == 1


def test_a_good_model_serves_through_a_bad_update_and_a_delete_frees_both(cluster, server):
    models.iris(cluster.folder / "good/model.joblib")
    (cluster.folder / "corrupt.joblib").write_bytes(b"not a pickle")
    server.client.apply(runtime("real"), service("iris", cluster.folder / "good"))
    server.client.apply(service("corrupt", cluster.folder / "corrupt.joblib"))
    pod = cluster.pod("real", builtin=True)
    server.ready("iris")
    assert "corrupt.joblib" in server.reaches("corrupt", reason="ModelLoadFailed")["message"]
    good = server.infer("iris", models.IRIS_ROWS)

    server.client.apply(service("iris", cluster.folder / "missing"))
    status = server.reaches("iris", transition="BlockedByFailedLoad", ready=True)
    assert "missing" in status["message"]
    assert server.infer("iris", models.IRIS_ROWS) == good

    server.client.delete(ISVC, "iris")
    assert cluster.keys_naming("iris") == []
    wait_for(lambda: pod.agent.metric("modelmesh_instance_used_bytes") == 0)


def test_file_paths_are_confined_to_the_configured_roots(cluster, server, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "model.joblib").touch()
    server.client.apply(runtime("fetching"), service("model", outside))
    cluster.pod("fetching")
    assert "--file-root" in server.reaches("model", reason="ModelLoadFailed")["message"]
    assert cluster.script("load") == []


def test_an_agent_waits_for_its_runtime_and_passes_paths_on_untouched(cluster, server):
    pod = cluster.pod()
    wait_for(lambda: pod.agent.events("waiting for the runtime to be declared"))
    server.client.apply(scripted_runtime(), scripted_service("model", "some/../path"))
    server.ready("model")
    assert cluster.script("load")[0]["path"] == "some/../path"


def test_of_two_agents_with_one_id_the_older_stops_and_says_why(cluster, server):
    server.client.apply(scripted_runtime())
    older = cluster.pod(id="twin").ready()
    cluster.pod(id="twin").ready()
    assert older.agent.wait() == 1
    assert "give each its own --id" in older.agent.log


READ_CONSTRAINTS = """
import sys, etcd3
host, port = sys.argv[1].split(":")
value, meta = etcd3.client(host, int(port)).get(sys.argv[2] + "/constraints/r")
print(value.decode(), meta.mod_revision)
print(etcd3.client(host, int(port)).get(sys.argv[2] + "/runtimes/r")[1].mod_revision)
"""


def test_the_stock_etcd3_client_reads_constraints_written_with_their_runtime(etcd, cluster, server):
    formats = [{"name": "onnx", "version": "1", "priority": 2}]
    server.client.apply(runtime("r", formats, protocolVersions=["grpc-v2"]))
    prefix = "/" + cluster.store.rpartition("/")[2]
    output = subprocess.check_output(
        [sys.executable, "-c", READ_CONSTRAINTS, etcd.endpoint, prefix],
        env={"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"},
        text=True,
    )
    value, revision, runtime_revision = output.split()
    assert value == '{"labels":{"mt:onnx":2,"mt:onnx:1":2,"pv:grpc-v2":0,"pv:v2":0,"rt:r":0}}'
    assert revision == runtime_revision
