"""Calls the service `iris` with the kserve SDK. Arguments: "grpc" or "http", an address, rows."""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

protocol, address, rows = sys.argv[1:]
rows = np.array(json.loads(rows), np.float32)


async def main():
    if protocol == "grpc":
        client, where, name = InferenceGRPCClient(address), [], {}
    else:
        client = InferenceRESTClient(RESTConfig(protocol="v2"))
        where, name = [f"http://{address}"], {"model_name": "iris"}

    answers = []
    for binary_data in (True, False):
        tensor = InferInput("X", list(rows.shape), "FP32")
        tensor.set_data_from_numpy(rows, binary_data=binary_data)
        response = await client.infer(*where, InferRequest("iris", [tensor], "mine"), **name)
        outputs = {output.name: output.as_numpy().tolist() for output in response.outputs}
        answers.append({"id": response.id, **outputs})
    health = [
        await client.is_server_live(*where),
        await client.is_server_ready(*where),
        await client.is_model_ready(*where, "iris"),
    ]
    await client.close()
    print(json.dumps({"health": health, "answers": answers}))


asyncio.run(main())
