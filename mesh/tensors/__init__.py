"""Open Inference Protocol REST bodies to and from protobuf, without numpy."""

from mesh.tensors.requests import request_from_json
from mesh.tensors.responses import metadata_to_json, response_to_json

__all__ = ["metadata_to_json", "request_from_json", "response_to_json"]
