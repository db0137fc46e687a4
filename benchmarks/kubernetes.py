"""How quickly kubectl learns the truth, on a real API server with the controller's own rights.

The model server loads at once, so that the figures are the mesh's own.
"""

import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.tools import Figure
from tests.support import wait_for
from tests.support.kube import DEPLOY, Cluster, service
from tests.support.kube_mesh import ServedNamespace
from tests.support.manifests import scripted_runtime

_PODS = 5
_SERVICES = 1000
_QUIET_S = 20


def measure():
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder) as cluster,
    ):
        cluster.install(DEPLOY / "overlays/quickstart")
        with ServedNamespace(cluster.namespace("modelmesh-serving"), Path(folder)) as served:
            delays_s = [_pod_ready_to_ready_s(served, f"late-{index}") for index in range(_PODS)]
            detail = f"the slowest of {_PODS}; the median is {statistics.median(delays_s):.2f} s"
            yield Figure("Kubernetes: from pod ready to `Ready`", max(delays_s), "s", detail, 1)
            yield Figure(
                "Kubernetes: 1,000 services converge", _converge_s(served), "s", at_most=60
            )
            writes = _writes_while_quiet(served)
            yield Figure("Kubernetes: writes once they have", writes, "", "in 20 s", at_most=0)


def _pod_ready_to_ready_s(served: ServedNamespace, name: str) -> float:
    """From the model server's first READY until the API server shows Ready."""
    served.home.apply(scripted_runtime(name, [name]), service(name, "size=1", name))
    served.home.wait_reason(name, "RuntimeUnhealthy")
    pod = served.mesh.pod(name)
    wait_for(lambda: served.home.ready(name).get("status") == "True")
    seen_at = time.time()
    notes = served.mesh.script("ready")
    return seen_at - next(each["time"] for each in notes if each["pid"] == pod.model_server.pid)


def _converge_s(served: ServedNamespace) -> float:
    """From the first create until every service shows Loaded."""
    home, http = served.home, served.home.cluster.http
    home.apply(scripted_runtime())
    served.mesh.pod("scripted", env={"CAPACITY": 100 * _SERVICES}).ready()
    waiting = {f"model-{index}" for index in range(_SERVICES)}
    since = http.get(home.path("isvc")).json()["metadata"]["resourceVersion"]

    def create(name: str) -> None:
        http.post(home.path("isvc"), json=service(name, "size=1", "script")).raise_for_status()

    started = time.monotonic()
    watch = {"watch": "true", "resourceVersion": since}
    with ThreadPoolExecutor(4) as pool, http.stream("GET", home.path("isvc"), params=watch) as seen:
        created = pool.map(create, sorted(waiting))
        for line in seen.iter_lines():
            found = json.loads(line)["object"]
            if any(
                each["reason"] == "Loaded" for each in found.get("status", {}).get("conditions", ())
            ):
                waiting.discard(found["metadata"]["name"])
            if not waiting:
                break
        elapsed_s = time.monotonic() - started
        list(created)
    assert not waiting, f"{len(waiting)} services never loaded"
    assert served.server.infer("model-999").model_name.startswith("model-999__")
    return elapsed_s


def _writes_while_quiet(served: ServedNamespace) -> float:
    """The controller's writes to Kubernetes, its Lease aside, and to the registry."""
    time.sleep(1)  # the last services' Events follow their status
    before = served.controller.metric("mesh_controller_writes_total")
    time.sleep(_QUIET_S)
    return served.controller.metric("mesh_controller_writes_total") - before
