"""Tells which revision answers, and whether a split is what it should be."""

import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

from tests.support.mesh import ISVC, http, request

CANDIDATE = "mesh-candidate"
BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP64", "shape": [1], "data": [1]}]})


def by_grpc(mesh, name, pin=None):
    """Returns the model that answered, and the candidate that the header named."""
    metadata = [(CANDIDATE, pin)] if pin else []
    answer, call = mesh.oip.ModelInfer.with_call(request(name), metadata=metadata, timeout=90)
    return answer.model_name, dict(call.initial_metadata()).get(CANDIDATE)


def by_rest(mesh, name, pin=None):
    url = f"{mesh.url}/v2/models/{quote(name, safe='')}/infer"
    status, headers, body = http(url, BODY.encode(), {CANDIDATE: pin} if pin else {})
    assert status == 200, body
    return json.loads(body)["model_name"], headers[CANDIDATE]


def sample(call, count):
    with ThreadPoolExecutor(4) as pool:
        return Counter(pool.map(lambda _: call(), range(count)))


def assert_split(counts, weights):
    """Allows five standard deviations, which a true split exceeds less than once in a million."""
    assert counts.keys() == weights.keys()
    total = counts.total()
    for key, weight in weights.items():
        share = weight / sum(weights.values())
        assert abs(counts[key] - total * share) <= 5 * math.sqrt(total * share * (1 - share)), (
            counts
        )


def revisions(mesh, name):
    return mesh.client.get(ISVC, name)["status"]["components"]["predictor"]


def shares(mesh, name):
    return {each["revisionName"]: each["percent"] for each in revisions(mesh, name)["traffic"]}
