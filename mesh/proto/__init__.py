"""Generated messages, and stubs derived from their descriptors.

MLServer, tritonclient and kserve each put a package `inference` in protobuf's default pool.
Ours live in a pool of their own, so that one program can import us and them.
"""

from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

POOL = descriptor_pool.DescriptorPool()


def stub(channel: grpc.Channel | grpc.aio.Channel, service: ServiceDescriptor) -> Any:
    """An object with one callable per method of `service`."""
    return SimpleNamespace(
        **{
            method.name: getattr(channel, _arity(method))(
                f"/{service.full_name}/{method.name}",
                request_serializer=GetMessageClass(method.input_type).SerializeToString,
                response_deserializer=GetMessageClass(method.output_type).FromString,
            )
            for method in service.methods
        }
    )


def handlers(servicer: object, service: ServiceDescriptor) -> grpc.GenericRpcHandler:
    """Serves the methods of `service` that `servicer` has."""
    return grpc.method_handlers_generic_handler(
        service.full_name,
        {
            method.name: getattr(grpc, f"{_arity(method)}_rpc_method_handler")(
                getattr(servicer, method.name),
                request_deserializer=GetMessageClass(method.input_type).FromString,
                response_serializer=GetMessageClass(method.output_type).SerializeToString,
            )
            for method in service.methods
            if hasattr(servicer, method.name)
        },
    )


def _arity(method: MethodDescriptor) -> str:
    sides = (method.client_streaming, method.server_streaming)
    return "_".join("stream" if streaming else "unary" for streaming in sides)
