"""How quickly things start: a load once its model server is ready, and a client command."""

import statistics

from benchmarks.tools import Figure, median_ms, scratch
from tests.support import wait_for
from tests.support.etcd import EtcdProcess
from tests.support.manifests import scripted_runtime, scripted_service
from tests.support.mesh import ISVC, Cluster

TRIALS = 10


def ready_to_load_ms(cluster, server, name, agent_first=True):
    server.client.apply(scripted_service(name))
    gate = cluster.folder / name
    pod = cluster.pod(env={"READY_GATE": gate})
    if agent_first:
        wait_for(lambda: server.client.list("Pod"))
    gate.touch()
    [load] = wait_for(lambda: cluster.script("load", name))
    server.client.delete(ISVC, name)
    pod.agent.stop()
    pod.model_server.kill()
    return (load["time"] - cluster.script("ready")[-1]["time"]) * 1000


def measure():
    with scratch() as folder, EtcdProcess() as etcd, Cluster(folder, etcd.url()) as cluster:
        server = cluster.server()
        server.client.apply(scripted_runtime())
        times = [ready_to_load_ms(cluster, server, f"model-{n}") for n in range(TRIALS)]
        cold = [ready_to_load_ms(cluster, server, f"cold-{n}", False) for n in range(TRIALS)]
        detail = (
            f"the slowest of {TRIALS}; the median is {statistics.median(times):.0f} ms."
            f" If it is READY before the agent has registered, the slowest is {max(cold):.0f} ms"
        )
        yield Figure("From a model server's READY to its first load", max(times), "ms", detail, 100)
        took_ms = median_ms(lambda _: server.cli("get", "isvc"), range(TRIALS))
        yield Figure("`mesh get isvc`, from start to exit", took_ms, "ms", at_most=500)
