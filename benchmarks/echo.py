"""The least a Python runtime can be: loads are instant, and a request is its own answer."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from mesh.proto import handlers, runtime_pb2

SERVICE = "inference.GRPCInferenceService"


class Runtime:
    def runtimeStatus(self, request, context):
        return runtime_pb2.RuntimeStatusResponse(
            status="READY",
            capacityInBytes=1 << 40,
            maxLoadingConcurrency=4,
            modelLoadingTimeoutMs=60_000,
            defaultModelSizeInBytes=1000,
            methodInfos={f"{SERVICE}/ModelInfer": {"idInjectionPath": [1]}},
        )

    def loadModel(self, request, context):
        return runtime_pb2.LoadModelResponse(sizeInBytes=1000)

    def unloadModel(self, request, context):
        return runtime_pb2.UnloadModelResponse()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1)])
    echo = {"ModelInfer": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    management = runtime_pb2.DESCRIPTOR.services_by_name["ModelRuntime"]
    server.add_generic_rpc_handlers(
        [handlers(Runtime(), management), grpc.method_handlers_generic_handler(SERVICE, echo)]
    )
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()
