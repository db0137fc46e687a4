"""The Open Inference Protocol over HTTP, on the built-in server."""

import gzip
import json
import struct
from urllib.parse import quote

import grpc
import pytest

from mesh.proto import inference_pb2 as oip
from mesh.proto.management_pb2 import RegisterModelRequest
from tests.support import models
from tests.support.manifests import scripted_runtime, scripted_service, service
from tests.support.mesh import Up, http

LIMIT = 2**20
IRIS = {"inputs": [{"name": "x", "datatype": "FP64", "shape": [3, 4], "data": models.IRIS_ROWS}]}
INFER = "/v2/models/iris/infer"
ECHO = """
class Model:
    def predict(self, inputs, parameters):
        return inputs | ({"mode": [parameters["mode"]]} if "mode" in parameters else {})
"""


@pytest.fixture(scope="module", params=["relay", "grpcio"])
def mesh(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rest")
    models.iris(folder / "iris/model.joblib")
    models.python_model(folder / "echo", ECHO)
    with Up(folder, max_message_bytes=LIMIT, transport=request.param) as mesh:
        mesh.client.apply(
            service("iris", folder / "iris"), service("echo", folder / "echo", "python")
        )
        mesh.client.apply(
            scripted_runtime(log=mesh.script.file), scripted_service("broken", "fail")
        )
        mesh.ready("iris"), mesh.ready("echo")
        yield mesh


def test_health_and_metadata(mesh):
    assert mesh.rest("/v2/health/live") == (200, {"live": True})
    assert mesh.rest("/v2/health/ready") == (200, {"ready": True})
    assert mesh.rest("/v2")[1]["extensions"] == ["binary_tensor_data"]
    by_grpc = mesh.oip.ModelMetadata(oip.ModelMetadataRequest(name="iris"))
    for path in ("/v2/models/iris", "/v2/models/iris/versions/1"):
        assert mesh.rest(f"{path}/ready") == (200, {"name": "iris", "ready": True})
        metadata = mesh.rest(path)[1]
        assert (metadata["name"], metadata["inputs"][0]["shape"]) == (by_grpc.name, [-1, 4])
    assert mesh.rest("/v2/models/broken/ready") == (503, {"name": "broken", "ready": False})


def test_rest_and_grpc_give_the_same_answer(mesh):
    by_grpc = mesh.infer("iris", models.IRIS_ROWS)
    for path in (INFER, "/v2/models/iris/versions/1/infer"):
        status, answer = mesh.rest(path, IRIS | {"id": "42"})
        assert (status, answer["id"], answer["model_name"]) == (200, "42", by_grpc.model_name)
        assert answer["outputs"][0]["data"] == list(by_grpc.outputs[0].contents.int64_contents)


@pytest.mark.parametrize(
    "datatype, data",
    [
        ("BOOL", [True, False]),
        *((f"UINT{bits}", [0, 2**bits - 1]) for bits in (8, 16, 32, 64)),
        *((f"INT{bits}", [-(2 ** (bits - 1)), 1]) for bits in (8, 16, 32, 64)),
        *((f"FP{bits}", [0.5, -2.0]) for bits in (16, 32, 64)),
    ],
)
def test_every_datatype_comes_back_as_it_went(mesh, datatype, data):
    tensor = {"name": "x", "datatype": datatype, "shape": [2, 1], "data": data}
    assert mesh.rest("/v2/models/echo/infer", {"inputs": [tensor]})[1]["outputs"] == [tensor]


def test_strings_stay_text_and_nulls_count_as_absent(mesh):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [3], "data": ["a", "größe", ""]}
    body = {"id": None, "outputs": None, "parameters": {"mode": "loud", "unset": None}}
    answer = mesh.rest("/v2/models/echo/infer", body | {"inputs": [tensor | {"parameters": None}]})
    mode = {"name": "mode", "datatype": "BYTES", "shape": [1], "data": ["loud"]}
    assert answer[1]["outputs"] == [tensor, mode]


def test_the_binary_extension(mesh):
    raw = struct.pack("<2f", 1.5, 2.5)
    tensor = {"name": "x", "datatype": "FP32", "shape": [2], "parameters": {"binary_data_size": 8}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    status, headers, body = http(f"{mesh.url}/v2/models/echo/infer", head + raw, headers)
    split = int(headers["Inference-Header-Content-Length"])
    assert (status, json.loads(body[:split])["outputs"], body[split:]) == (200, [tensor], raw)


def test_a_name_with_anything_in_it(mesh):
    id = "a/b {c}?é%2F"
    mesh.api.registerModel(RegisterModelRequest(modelId=id, modelInfo={"type": "script"}))
    answer = mesh.rest(f"/v2/models/{quote(id, safe='')}/infer", {"inputs": []})
    assert answer[1]["model_name"] == id


def test_a_wrong_shape_or_type_is_the_callers_error(mesh):
    tensor = IRIS["inputs"][0]
    for wrong in ({"shape": [4, 3]}, {"shape": [6, 2], "data": [1] * 12}, {"datatype": "BYTES"}):
        status, answer = mesh.rest(INFER, {"inputs": [tensor | wrong]})
        assert status == 400 and list(answer) == ["error"]
    with pytest.raises(grpc.RpcError) as caught:
        mesh.infer("iris", [[1.0, 2.0]])
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "path, body, headers, status, cause",
    [
        ("/v2/models/nobody/infer", IRIS, {}, 404, "not found"),
        ("/v2/models/nobody/ready", None, {}, 404, "not found"),
        ("/v2/models/broken/infer", IRIS, {}, 500, "told to fail"),
        ("/v3", None, {}, 404, "Not Found"),
        (INFER, None, {}, 405, "Not Allowed"),
        (INFER, b"{", {}, 400, "JSON"),
        (INFER, IRIS, {"Inference-Header-Content-Length": "-1"}, 400, "number of bytes"),
        (INFER, b" " * (LIMIT + 1), {}, 413, str(LIMIT)),
        (INFER, gzip.compress(b" " * 100 * LIMIT), {"Content-Encoding": "gzip"}, 413, str(LIMIT)),
    ],
    ids=lambda value: "body" if isinstance(value, bytes) else None,
)
def test_errors_have_the_protocols_shape(mesh, path, body, headers, status, cause):
    answer = mesh.rest(path, body, headers)
    assert answer[0] == status and cause in answer[1]["error"]


def test_a_small_body_that_makes_large_tensors_meets_the_same_limit(mesh):
    tensor = {"name": "x", "datatype": "FP64", "shape": [LIMIT // 7], "data": [0] * (LIMIT // 7)}
    status, answer = mesh.rest("/v2/models/echo/infer", {"inputs": [tensor]})
    assert status == 413 and "as tensors" in answer["error"]


def test_a_compressed_body(mesh):
    body = gzip.compress(json.dumps(IRIS).encode())
    assert mesh.rest(INFER, body, {"Content-Encoding": "gzip"}) == mesh.rest(INFER, IRIS)
