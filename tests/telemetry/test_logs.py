"""Log lines, request ids and trace headers."""

import asyncio
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import quote

import grpc
import pytest

from mesh.errors import Code
from mesh.proto import management_pb2
from mesh.transport import Head, Status, Transport, call_unary, refuse
from tests.support import free_port, wait_for
from tests.support.manifests import experiment, scripted_runtime, scripted_service
from tests.support.mesh import Role, Up, http, request

HOSTILE = "a\x1b[31m\r\nforged\x07\x9b\u2028\u202e<b>"
TRACE = {
    "traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
    "tracestate": "vendor=1",
    "b3": "80f198ee56343ba864fe8b2a57d3eff7-e457b5a2e4d86bd1-1",
    "x-b3-traceid": "80f198ee56343ba864fe8b2a57d3eff7",
    "x-request-id": "mine",
}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("logs"), access_log=True) as mesh:
        mesh.client.apply(
            scripted_runtime(log=mesh.script.file),
            scripted_service("iris"),
            experiment("trial", {"iris": 1}),
        )
        mesh.ready("iris")
        yield mesh


def logged(mesh, **fields):
    lines = wait_for(lambda: [e for e in mesh.events("request") if fields.items() <= e.items()])
    assert len(lines) == 1
    return lines[0]


def test_a_line_has_the_request_id_the_name_and_the_model_that_answered(mesh):
    answer, call = mesh.oip.ModelInfer.with_call(request("trial"))
    line = logged(mesh, request_id=dict(call.initial_metadata())["x-request-id"])
    assert answer.model_name.startswith("iris__isvc-")
    assert (line["name"], line["model"]) == ("trial", answer.model_name)
    assert (line["method"], line["code"]) == ("ModelInfer", "OK")


def test_a_rest_callers_own_request_id_is_kept(mesh):
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]})
    url = f"{mesh.url}/v2/models/iris/infer"
    status, headers, _ = http(url, body.encode(), {"X-Request-Id": "order-17"})
    assert (status, headers["X-Request-Id"]) == (200, "order-17")
    assert logged(mesh, request_id="order-17")["name"] == "iris"


def test_a_refused_call_is_logged_with_no_model_under_the_id_that_its_caller_gets(mesh):
    with pytest.raises(grpc.RpcError) as caught:
        mesh.infer("nothing")
    line = logged(mesh, request_id=dict(caught.value.trailing_metadata())["x-request-id"])
    assert (line["name"], line["model"], line["code"]) == ("nothing", None, "NOT_FOUND")
    status, headers, _ = http(f"{mesh.url}/v2/models/nobody")
    assert status == 404
    assert logged(mesh, request_id=headers["X-Request-Id"])["name"] == "nobody"


def test_a_caller_that_leaves_as_it_is_answered_is_no_problem_to_report(tmp_path):
    with Up(tmp_path, transport="grpcio") as mesh, ThreadPoolExecutor(30) as pool:
        ask = partial(mesh.api.getModelStatus, management_pb2.GetStatusRequest(modelId="any"))
        calls = [pool.submit(ask, timeout=n % 30 / 1000) for n in range(3000)]
        assert any(call.exception() for call in calls)
        pool.shutdown()
        assert ask() and mesh.stop() == 0
        assert mesh.events("a library reported a problem") == []


class Recorder:
    """A model server's data port. grpcio would hide grpc-trace-bin, so this is our transport."""

    def open(self, head, reply):
        self.seen = dict(head.metadata)
        return refuse(reply, Status(Code.ABORTED, "seen"))


async def test_trace_headers_reach_the_model_server(tmp_path):
    recorder, transport = Recorder(), Transport()
    data = await transport.listen("127.0.0.1:0", recorder)
    management = f"port:{free_port()}"
    manifest = scripted_runtime(
        log=tmp_path / "scripted.jsonl",
        grpcEndpoint=management,
        grpcDataEndpoint=f"port:{data.address.rpartition(':')[2]}",
    )
    manifest["spec"]["containers"][0]["args"] = [management]
    with Up(tmp_path) as mesh:
        mesh.client.apply(manifest, scripted_service("iris"))
        channel, sent = transport.connect(mesh.address), TRACE | {"grpc-trace-bin": "AABL+S81d7NN"}
        head = Head("/inference.GRPCInferenceService/ModelInfer", tuple(sent.items()))
        answer = await call_unary(channel, head, request("iris").SerializeToString())
        assert answer.status.code is Code.ABORTED
        assert sent.items() <= recorder.seen.items()

        recorder.seen = {}
        assert (await asyncio.to_thread(mesh.rest, "/v2/models/iris", None, TRACE))[0] == 409
        assert TRACE.items() <= recorder.seen.items()
        await channel.close()
    await data.close(0)


def test_control_characters_stay_escaped_in_json(mesh):
    info = {"type": "rt:scripted", "path": "fail"}
    mesh.api.registerModel(management_pb2.RegisterModelRequest(modelId=HOSTILE, modelInfo=info))
    with pytest.raises(grpc.RpcError):
        mesh.infer(HOSTILE)
    assert logged(mesh, name=HOSTILE)["model"] == HOSTILE
    assert mesh.events("load failed")[0]["model"] == HOSTILE
    assert all(line.isprintable() and json.loads(line) for line in mesh.log.split("\n")[:-1])


def test_control_characters_stay_escaped_in_text(tmp_path):
    with Role(
        tmp_path, "up", data_dir=tmp_path, http_port=0, access_log=True, log_format="text"
    ) as up:
        url = wait_for(lambda: re.search(r"http='(.*?)'", up.log))[1]
        assert http(f"{url}/v2/models/{quote(HOSTILE, safe='')}")[0] == 404
        wait_for(lambda: f"name={HOSTILE!r}" in up.log)
        assert up.log.replace("\n", "").isprintable()


@pytest.mark.parametrize("format", ["text", "json"])
def test_exceptions_and_libraries_cannot_forge_a_line(format):
    program = f"""
import logging, structlog
from mesh.telemetry import configure_logging
configure_logging("info", {format!r})
structlog.get_logger().error("ours", exc_info=ValueError({HOSTILE!r}))
logging.getLogger("aiohttp.server").error("%s", {HOSTILE!r}, exc_info=ValueError({HOSTILE!r}))
logging.getLogger("asyncio").warning({HOSTILE!r})
"""
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr
    lines = log.decode().rstrip("\n").split("\n")
    assert all(line.isprintable() for line in lines)
    assert len([line for line in lines if not line.startswith(" ")]) == 3
    assert log.count(b"forged") == 4
