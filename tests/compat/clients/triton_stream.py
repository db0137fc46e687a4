"""Sends three requests on one tritonclient stream. Arguments: an address and a service."""

import json
import queue
import sys

import numpy as np
from tritonclient import grpc

address, name = sys.argv[1:]
client, results, seen = grpc.InferenceServerClient(address), queue.Queue(), []
client.start_stream(lambda result, error: results.put(error or result))
for value in (1, 2, 3):
    tensor = grpc.InferInput("x", [1], "FP32").set_data_from_numpy(np.array([value], np.float32))
    client.async_stream_infer(name, [tensor])
    result = results.get(timeout=60)  # before the next is sent: nothing may be held back
    if isinstance(result, Exception):
        raise result
    seen += result.as_numpy("y").tolist()
client.stop_stream()
print(json.dumps(seen))
