"""A whole custom runtime, in plain grpcio. Its models are polynomials, as lists of coefficients.

Needs `pip install grpcio grpcio-tools`, and the two .proto files that it compiles at start.
"""

import json
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

sys.path.append(str(Path(__file__).resolve().parents[2] / "protos"))
spi, spi_grpc = grpc.protos_and_services("mmesh/runtime.proto")
oip, oip_grpc = grpc.protos_and_services("inference/inference.proto")

models = {}


class Management(spi_grpc.ModelRuntimeServicer):
    """What the agent calls. It does the downloading, and decides what to load and to evict."""

    def runtimeStatus(self, request, context):
        models.clear()  # READY promises an empty server, even if only the agent restarted
        return spi.RuntimeStatusResponse(
            status="READY",
            capacityInBytes=256 << 20,
            maxLoadingConcurrency=2,
            modelLoadingTimeoutMs=30_000,
            defaultModelSizeInBytes=64 << 10,
            runtimeVersion="1",
            # The agent is to write the model's id in field 1, model_name.
            methodInfos={"inference.GRPCInferenceService/ModelInfer": {"idInjectionPath": [1]}},
        )

    def loadModel(self, request, context):
        try:
            coefficients = [float(c) for c in json.loads(Path(request.modelPath).read_bytes())]
        except (OSError, TypeError, ValueError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"not a polynomial: {error}")
        models[request.modelId] = coefficients
        return spi.LoadModelResponse(sizeInBytes=1024 + 32 * len(coefficients))

    def unloadModel(self, request, context):
        models.pop(request.modelId, None)  # also called after a load that failed
        return spi.UnloadModelResponse()


class Inference(oip_grpc.GRPCInferenceServiceServicer):
    def ModelInfer(self, request, context):
        coefficients = models.get(request.model_name)
        if coefficients is None:  # on NOT_FOUND the mesh loads the model again, and retries
            context.abort(grpc.StatusCode.NOT_FOUND, "no such model")
        if [tensor.datatype for tensor in request.inputs] != ["FP64"]:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "send one FP64 tensor")

        xs = request.inputs[0].contents.fp64_contents
        if request.raw_input_contents:
            xs = [x for (x,) in struct.iter_unpack("<d", request.raw_input_contents[0])]
        ys = [sum(c * x**power for power, c in enumerate(coefficients)) for x in xs]

        response = oip.ModelInferResponse(model_name=request.model_name, id=request.id)
        response.outputs.add(name="y", datatype="FP64", shape=request.inputs[0].shape)
        response.raw_output_contents.append(struct.pack(f"<{len(ys)}d", *ys))
        return response


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(8))
    spi_grpc.add_ModelRuntimeServicer_to_server(Management(), server)
    oip_grpc.add_GRPCInferenceServiceServicer_to_server(Inference(), server)
    endpoint = os.environ.get("MESH_RUNTIME_ENDPOINT", "port:8085")  # or unix:PATH
    server.add_insecure_port(endpoint if endpoint[:5] == "unix:" else f"127.0.0.1:{endpoint[5:]}")
    server.start()
    server.wait_for_termination()
