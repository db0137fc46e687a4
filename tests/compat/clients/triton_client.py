"""Calls the service `iris` with tritonclient. Arguments: "grpc" or "http", an address, rows."""

import importlib
import json
import sys

import numpy as np
from tritonclient.utils import InferenceServerException

protocol, address, rows = sys.argv[1:]
api = importlib.import_module(f"tritonclient.{protocol}")
client = api.InferenceServerClient(address)
rows = np.array(json.loads(rows), np.float32)
as_json = {"as_json": True} if protocol == "grpc" else {}


def infer(name, **encoding):
    tensor = api.InferInput("X", list(rows.shape), "FP32")
    tensor.set_data_from_numpy(rows, **encoding)
    outputs = [api.InferRequestedOutput(each, **encoding) for each in ("label", "probabilities")]
    result = client.infer(name, [tensor], outputs=outputs, request_id="mine")
    return {
        "id": result.get_response(**as_json)["id"],
        "label": result.as_numpy("label").tolist(),
        "probabilities": result.as_numpy("probabilities").tolist(),
    }


def refusal():
    try:
        return infer("absent")
    except InferenceServerException as error:
        return [error.status(), error.message()]


encodings = [{}] if protocol == "grpc" else [{"binary_data": True}, {"binary_data": False}]
seen = {
    "health": [client.is_server_live(), client.is_server_ready(), client.is_model_ready("iris")],
    "server": client.get_server_metadata(**as_json),
    "model": client.get_model_metadata("iris", **as_json),
    "answers": [infer("iris", **encoding) for encoding in encodings],
    "refusal": refusal(),
}
print(json.dumps(seen))
