"""Copies follow load, and pods follow models."""

from tests.support import wait_for
from tests.support.etcd import Etcd
from tests.support.manifests import scripted_runtime, scripted_service
from tests.support.mesh import ISVC, Cluster, Up
from tests.support.traffic import Traffic, answering_pid

QUICK = {"summary_s": 0.2, "busy_s": 0.5, "steady_gap_s": 1, "scale_down_s": 2}


def wanted_pods(mesh):
    return mesh.client.get("ServingRuntime", "scripted")["status"].get("wantedPods")


def test_fifty_callers_of_a_slow_model_get_a_second_copy_until_they_leave(tmp_path, etcd_url):
    with Cluster(tmp_path, etcd_url, tune=QUICK) as cluster:
        server = cluster.server()
        server.client.apply(scripted_runtime(), scripted_service("model", "delay=0.2"))
        pods = [cluster.pod(), cluster.pod()]
        server.ready("model")
        with Traffic(answering_pid(server, "model"), callers=50) as traffic:
            wait_for(lambda: len(server.holders("model")) == 2)
            traffic.flows(100)
            traffic.answers.clear()
            traffic.flows(300)
        assert all(traffic.answers[pod.model_server.pid] > 100 for pod in pods)
        wait_for(lambda: len(server.holders("model")) == 1)


def test_replica_bounds_change_copies_and_reload_nothing(tmp_path):
    with Up(tmp_path, tune={"lease_s": 2, "suspect_s": 0.1}) as mesh:
        mesh.client.apply(scripted_runtime(log=mesh.script.file, replicas=3))
        mesh.client.apply(scripted_service("model", minReplicas=1))
        mesh.reaches("model", active="Loaded", totalCopies=1)
        mesh.client.apply(scripted_service("model", minReplicas=3))
        wait_for(lambda: len(mesh.holders("model")) == 3)
        mesh.client.apply(scripted_service("model", maxReplicas=1))
        wait_for(lambda: len(mesh.script("unload")) == 2)
        assert len(mesh.holders("model")) == 1 and len(mesh.script("load")) == 3


def test_a_runtime_without_models_has_no_pods(tmp_path):
    with Up(tmp_path, scale_to_zero_after=0.2) as mesh:
        mesh.client.apply(scripted_runtime(log=mesh.script.file))
        wait_for(lambda: wanted_pods(mesh) == 0)
        mesh.client.apply(scripted_service("model"))
        mesh.ready("model")
        mesh.client.delete(ISVC, "model")
        wait_for(lambda: wanted_pods(mesh) == 0 and not mesh.client.list("Pod"))


def test_an_idle_runtime_sleeps_and_a_request_wakes_it_and_waits(tmp_path):
    with Up(tmp_path, tune=QUICK) as mesh:
        annotations = {"serving.mesh.dev/idle-seconds": "2"}
        mesh.client.apply(scripted_runtime(log=mesh.script.file, annotations=annotations))
        mesh.client.apply(scripted_service("model"))
        first = answering_pid(mesh, "model")()
        wait_for(lambda: not mesh.client.list("Pod"))
        mesh.reaches("model", active="Standby", ready=True)
        assert answering_pid(mesh, "model")() != first


def test_an_outage_of_the_store_is_not_idleness(tmp_path):
    with Etcd() as etcd, Up(tmp_path, store=etcd.url(), tune=QUICK) as mesh:
        annotations = {"serving.mesh.dev/idle-seconds": "4"}
        mesh.client.apply(scripted_runtime(log=mesh.script.file, annotations=annotations))
        mesh.client.apply(scripted_service("model"))
        with Traffic(answering_pid(mesh, "model")) as traffic:
            mesh.ready("model")
            etcd.stop()
            wait_for(lambda: any(each["key"][0] == "runtime" for each in mesh.events("will retry")))
            etcd.start()
            wait_for(lambda: mesh.events("reconnected to etcd"))
            traffic.flows(500)
        assert len(mesh.script("load")) == 1 and not mesh.events("draining")


def test_pods_are_added_under_cache_pressure_up_to_the_bound_and_go_again(tmp_path):
    with Up(tmp_path, tune=QUICK) as mesh:
        annotations = {"serving.mesh.dev/max-pods": "2"}
        env, names = {"CAPACITY": 100}, ["a", "b", "c"]
        mesh.client.apply(scripted_runtime(log=mesh.script.file, env=env, annotations=annotations))
        mesh.client.apply(*(scripted_service(name, "size=60") for name in names))
        with Traffic(lambda: len([mesh.infer(name) for name in names]), callers=1) as traffic:
            wait_for(lambda: len({pod for name in names for pod in mesh.holders(name)}) == 2)
            traffic.flows(50)
            assert wanted_pods(mesh) == 2
        for name in names[1:]:
            mesh.client.delete(ISVC, name)
        wait_for(lambda: len(mesh.client.list("Pod")) == 1)
