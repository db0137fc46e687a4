"""ModelMesh's ServingRuntimes under `mesh up`, with the real servers behind them."""

import json
import os

import grpc
import psutil
import pytest

from mesh.local.commands import plan
from mesh.proto import inference_pb2 as pb
from mesh.resources import parse
from tests.support import models, tool, triton, wait_for
from tests.support.etcd import Etcd
from tests.support.manifests import service
from tests.support.mesh import Cluster, Process, Up
from tests.support.model_servers import is_alive, stock_runtime
from tests.support.s3 import S3

pytestmark = pytest.mark.slow

IMPLEMENTATION = """
import joblib
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse
from mlserver.utils import get_model_uri

class Custom(MLModel):
    async def load(self):
        self.model = joblib.load(await get_model_uri(self.settings, ["model.joblib"]))
        return True

    async def predict(self, payload):
        labels = self.model.predict(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(
            model_name=self.name, outputs=[NumpyCodec.encode_output("labels", labels)]
        )
"""


def on_path(programs):
    return {"PATH": f"{programs}{os.pathsep}{os.defpath}"}


def rest_answer(mesh, name, datatype, shape, data):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "data": data}
    status, answer = mesh.rest(f"/v2/models/{name}/infer", {"inputs": [tensor]})
    assert status == 200, answer
    return answer["outputs"][0]["data"]


def test_a_custom_mlserver_class_serves_a_model_from_s3(tmp_path):
    labels = models.iris(tmp_path / "model.joblib", seed=1).predict(models.IRIS_ROWS).tolist()
    runtime = stock_runtime(
        "mlserver",
        ["custom"],
        PYTHONPATH=models.python_model(tmp_path / "image", IMPLEMENTATION),
        MLSERVER_MODEL_IMPLEMENTATION="model.Custom",
    )
    annotations = {
        "serving.kserve.io/deploymentMode": "ModelMesh",
        "serving.kserve.io/secretKey": "localMinIO",
    }
    iris = service("iris", "s3://models/sklearn/iris", annotations=annotations)
    iris["spec"]["predictor"]["model"] |= {
        "modelFormat": {"name": "custom", "version": "1"},
        "name": "",
        "resources": {},
    }
    (config := tmp_path / "storage-config").mkdir()

    with S3() as s3, Up(tmp_path, env=on_path(tool("mlserver/bin")), storage_config=config) as mesh:
        s3.put("sklearn/iris/model.joblib", (tmp_path / "model.joblib").read_bytes())
        (config / "localMinIO").write_text(json.dumps(s3.entry))
        mesh.client.apply(runtime, iris)
        mesh.ready("iris")
        answer = mesh.infer("iris", models.IRIS_ROWS)
        assert list(answer.outputs[0].contents.int64_contents) == labels
        assert answer.model_name.startswith("iris__isvc-")
        assert rest_answer(mesh, "iris", "FP64", [3, 4], models.IRIS_ROWS) == labels

        # A model that MLServer has lost is loaded again for the request that finds it gone.
        family = psutil.Process(mesh.pid).children(recursive=True)
        server = next(each for each in family if "start" in each.cmdline())
        listening = [each for each in server.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}
        with grpc.insecure_channel(f"127.0.0.1:{server.environ()['MLSERVER_GRPC_PORT']}") as direct:
            unload = direct.unary_unary("/inference.GRPCInferenceService/RepositoryModelUnload")
            unload(
                pb.RepositoryModelUnloadRequest(model_name=answer.model_name).SerializeToString()
            )
        assert rest_answer(mesh, "iris", "FP64", [3, 4], models.IRIS_ROWS) == labels

        mesh.client.delete("InferenceService", "iris")
        wait_for(lambda: not list(mesh.data_dir.glob("pods/*/models/**/iris*")))
        assert mesh.stop() == 0
        wait_for(lambda: not any(map(is_alive, family)))


def test_triton_serves_calls_and_streams_and_outlives_a_bad_model(tmp_path, stock_client):
    with Up(tmp_path, env=on_path(triton.install(tmp_path))) as mesh:
        bad = triton.write_adder(tmp_path / "bad", 0, "raise ValueError('no weights')")
        mesh.client.apply(stock_runtime("triton", ["tpy"]), service("bad", bad, "tpy"))
        assert "no weights" in mesh.reaches("bad", reason="ModelLoadFailed")["message"]

        mesh.client.apply(service("add", triton.write_adder(tmp_path / "add", 10), "tpy"))
        mesh.ready("add")
        assert rest_answer(mesh, "add", "FP32", [2], [1, 2]) == [11, 12]
        assert mesh.rest("/v2/models/add")[1]["inputs"][0]["name"] == "x"
        assert stock_client("triton_stream.py", mesh.address, "add") == [11, 12, 13]

        # The server's repository is the agent's alone.
        model_id = mesh.oip.ModelMetadata(pb.ModelMetadataRequest(name="add")).name
        with pytest.raises(grpc.RpcError) as refused:
            mesh.oip.RepositoryModelUnload(
                pb.RepositoryModelUnloadRequest(model_name=model_id),
                metadata=[("mm-vmodel-id", "add")],
            )
        assert refused.value.code() is grpc.StatusCode.UNIMPLEMENTED

        family = psutil.Process(mesh.pid).children(recursive=True)
        mesh.kill()
        wait_for(lambda: not any(map(is_alive, family)))


def test_a_separate_agent_drives_triton_and_so_does_its_successor(tmp_path):
    """As in a pod on Kubernetes, where the agent's container may restart alone."""
    runtime = stock_runtime("triton", ["tpy"], triton.install(tmp_path))
    command = plan(parse(runtime), tmp_path)
    options = {
        "runtime_endpoint": command.data_address.replace("127.0.0.1", "port"),
        "models_dir": tmp_path / "models",
    }
    with Etcd() as etcd, Cluster(tmp_path, etcd.url("triton")) as cluster:
        server = cluster.server()
        server.client.apply(runtime, service("add", triton.write_adder(tmp_path / "add", 1), "tpy"))
        model_server = cluster.enter_context(Process(tmp_path, command.argv))
        cluster.callback(model_server.stop)  # so that it frees its shared memory
        for _ in range(2):
            agent = cluster.agent("triton-1.x", id="pod", drain_grace=0, **options)
            server.reaches("add", active="Loaded")
            assert rest_answer(server, "add", "FP32", [1], [1]) == [2]
            assert agent.stop() == 0
            server.reaches("add", reason="RuntimeUnhealthy")


@pytest.fixture(scope="module")
def bare_mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    with Up(folder, env={"PATH": folder}) as mesh:
        yield mesh


@pytest.mark.parametrize(
    ("server_type", "advice"),
    [
        ("mlserver", "pip install mlserver"),
        ("triton", "Install Triton"),
        ("ovms", "The ovms adapter is not built in. An adapter container of your own"),
        ("torchserve", "The torchserve adapter is not built in. An adapter container of your own"),
    ],
)
def test_status_says_what_a_runtime_lacks(bare_mesh, tmp_path, server_type, advice):
    bare_mesh.client.apply(
        stock_runtime(server_type, [server_type]), service(server_type, tmp_path, server_type)
    )

    def says():
        runtime = bare_mesh.client.get("ServingRuntime", f"{server_type}-1.x")
        ready = runtime["status"]["conditions"][-1]
        return ready["status"] == "False" and advice in ready["message"]

    wait_for(says)
    assert bare_mesh.status(server_type)["reason"] == "RuntimeUnhealthy"
    assert advice in bare_mesh.cli("describe", "isvc", server_type).stdout
