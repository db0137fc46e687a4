"""What the codec makes of a REST body is accepted by stock model servers."""

import json
import struct

import pytest

from mesh.tensors import request_from_json, response_to_json
from tests.support import tool, triton
from tests.support.model_servers import local_model, running, stock_runtime

pytestmark = pytest.mark.slow

DATA = {
    "BOOL": [True, False],
    **{f"INT{bits}": [-(2 ** (bits - 1)), 1] for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": [2**bits - 1, 1] for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": [-0.5, 1024.0] for bits in (16, 32, 64)},
    "BYTES": ["né", ""],
}
TRITON_ECHO = """
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        return [
            utils.InferenceResponse([utils.Tensor(x.name(), x.as_numpy()) for x in each.inputs()])
            for each in requests
        ]
"""
MLSERVER_ECHO = """
from mlserver import MLModel, types

class Echo(MLModel):
    async def predict(self, request):
        outputs = [
            types.ResponseOutput(name=x.name, datatype=x.datatype, shape=x.shape, data=x.data)
            for x in request.inputs
        ]
        return types.InferenceResponse(model_name=self.name, outputs=outputs)
"""


def mlserver_echo(folder):
    (folder / "echo.py").write_text(MLSERVER_ECHO)
    (folder / "model-settings.json").write_text('{"implementation": "echo.Echo"}')
    return tool("mlserver/bin")


def triton_echo(folder):
    tensors = ",".join(
        f'{{name: "{name}", data_type: TYPE_{name.replace("BYTES", "STRING")}, dims: [1, 2]}}'
        for name in DATA
    )
    inputs = tensors.replace("]}", "], optional: true}")
    (folder / "config.pbtxt").write_text(f'backend: "python" input [{inputs}] output [{tensors}]')
    (folder / "1").mkdir()
    (folder / "1/model.py").write_text(TRITON_ECHO)
    return triton.install(folder.parent / "triton")


def tensors(names):
    return [{"name": name, "datatype": name, "shape": [1, 2], "data": DATA[name]} for name in names]


@pytest.mark.parametrize(("kind", "write"), [("mlserver", mlserver_echo), ("triton", triton_echo)])
async def test_typed_raw_and_binary_requests_are_accepted(tmp_path, kind, write):
    (folder := tmp_path / "echo").mkdir()
    async with running(stock_runtime(kind, ["custom"], write(folder)), tmp_path) as pod:
        await pod.server.load(local_model("echo", folder, "custom"))

        async def ask(body, binary=b""):
            header = json.dumps(body).encode()
            request = request_from_json(header + binary, len(header))
            request.model_name = pod.server.served_name("echo")
            answer, length = response_to_json(await pod.stub.ModelInfer(request), request)
            outputs = json.loads(answer[:length])["outputs"]
            return {each["name"]: each.get("data") for each in outputs}, answer[length:]

        parameters = {"text": "a", "count": 1, "ratio": 0.5, "flag": True}
        for names in (DATA.keys() - {"FP16"}, DATA):  # FP16 makes them all raw
            outputs = [{"name": name} for name in names]
            body = {"inputs": tensors(names), "outputs": outputs, "parameters": parameters}
            assert (await ask(body))[0] == {name: DATA[name] for name in names}

        raw = struct.pack("<2f", 1, 2)
        binary = {**tensors(["FP32"])[0], "data": None, "parameters": {"binary_data_size": 8}}
        body = {
            "inputs": [binary, *tensors(["BYTES"])],
            "outputs": [{"name": "FP32"}, {"name": "BYTES", "parameters": {"binary_data": False}}],
            "parameters": {"binary_data_output": True},
        }
        assert await ask(body, raw) == ({"FP32": None, "BYTES": DATA["BYTES"]}, raw)
