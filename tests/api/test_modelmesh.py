"""`mmesh.ModelMesh` as ModelMesh's clients know it."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mesh.proto import management_pb2 as pb
from tests.support import wait_for
from tests.support.manifests import runtime, scripted_runtime, scripted_service
from tests.support.mesh import Up

Model, VModel = pb.ModelStatusInfo, pb.VModelStatusInfo


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("api"), tune={"retry_s": 600}, scale_to_zero_after=-1) as mesh:
        mesh.client.apply(scripted_runtime(log=mesh.script.file))
        mesh.client.apply(scripted_service("declared"))
        mesh.ready("declared")
        yield mesh


class Api:
    """The RPCs, with every id made unique to one test."""

    def __init__(self, mesh):
        self._api, self._suffix = mesh.api, uuid.uuid4().hex[:8]

    def id(self, name):
        return name and f"{name}-{self._suffix}"

    def register(self, id, path="", type="mt:script", **fields):
        info = {"type": type, "path": path}
        request = pb.RegisterModelRequest(modelId=self.id(id), modelInfo=info, **fields)
        return self._api.registerModel(request)

    def unregister(self, id):
        return self._api.unregisterModel(pb.UnregisterModelRequest(modelId=self.id(id)))

    def status(self, id):
        return self._api.getModelStatus(pb.GetStatusRequest(modelId=self.id(id)))

    def ensure(self, id, **fields):
        return self._api.ensureLoaded(pb.EnsureLoadedRequest(modelId=self.id(id), **fields))

    def point(self, name, target, path=None, expected="", **fields):
        if path is not None:
            fields |= {"modelInfo": {"type": "mt:script", "path": path}}
        ids = {"targetModelId": self.id(target), "expectedTargetModelId": self.id(expected)}
        return self._api.setVModel(pb.SetVModelRequest(vModelId=self.id(name), **ids, **fields))

    def auto(self, name, target, path="", **fields):
        return self.point(name, target, path, autoDeleteTargetModel=True, **fields)

    def delete(self, name, owner=""):
        return self._api.deleteVModel(pb.DeleteVModelRequest(vModelId=self.id(name), owner=owner))

    def vstatus(self, name, owner=""):
        request = pb.GetVModelStatusRequest(vModelId=self.id(name), owner=owner)
        return self._api.getVModelStatus(request)

    def refuses(self, call, code, message):
        with pytest.raises(grpc.RpcError) as caught:
            call()
        details = caught.value.details().replace(f"-{self._suffix}", "")
        assert (caught.value.code().name, details) == (code, message)


@pytest.fixture
def api(mesh):
    return Api(mesh)


def test_health(mesh):
    check = health_pb2_grpc.HealthStub(mesh.channel).Check
    for service in ("", "mmesh.ModelMesh", "mesh.v1.Registry"):
        assert check(health_pb2.HealthCheckRequest(service=service)).status == 1


def test_empty_and_oversized_ids(api):
    for call in (api.register, api.unregister, api.status, api.ensure):
        api.refuses(
            lambda call=call: call(""), "INVALID_ARGUMENT", "must provide non-empty modelId"
        )
        with pytest.raises(grpc.RpcError, match="512"):
            call("x" * 600)


def test_register_is_idempotent_and_refuses_a_different_model(api):
    assert api.status("m").status == Model.NOT_FOUND
    assert api.register("m", sync=True).status == api.register("m").status == Model.NOT_LOADED
    message = "Model already exists with different attribute values"
    api.refuses(lambda: api.register("m", "other"), "ALREADY_EXISTS", message)
    message = "Must provide non-empty model type string"
    api.refuses(lambda: api.register("n", type=""), "INVALID_ARGUMENT", message)
    api.unregister("m"), api.unregister("m")
    assert api.status("m").status == Model.NOT_FOUND


def test_loading_with_and_without_sync(api, mesh, tmp_path):
    api.refuses(lambda: api.ensure("m"), "NOT_FOUND", "model not found")
    assert api.register("m", f"gate={tmp_path}/go", loadNow=True).status == Model.LOADING
    wait_for(
        lambda: [copy.copyStatus for copy in api.status("m").modelCopyInfos] == [Model.LOADING]
    )
    (tmp_path / "go").touch()
    info = api.ensure("m", sync=True)
    assert info.status == Model.LOADED
    [copy] = info.modelCopyInfos
    assert copy.copyStatus == Model.LOADED and copy.location.startswith("scripted-") and copy.time
    api.unregister("m")
    wait_for(lambda: mesh.script("unload", api.id("m")))


def test_a_failed_load_is_an_ok_reply(api):
    info = api.register("m", "fail", loadNow=True, sync=True)
    assert (info.status, info.errors) == (Model.LOADING_FAILED, ["INVALID_ARGUMENT: told to fail"])
    assert api.status("m") == api.ensure("m", sync=True) == info


def test_only_a_call_that_tries_to_load_hears_that_no_runtime_fits(api):
    info = api.register("m", type="rt:nowhere", loadNow=True, sync=True)
    assert info.status == Model.LOADING_FAILED
    assert info.errors == [
        "There are no running instances that meet the label requirements of type rt:nowhere:"
        " [_no_runtime]"
    ]
    assert api.status("m") == Model(status=Model.NOT_LOADED)


def test_a_runtime_without_pods_is_named_in_the_error(api, mesh):
    mesh.client.apply(runtime("podless", ["rare"], replicas=0))
    [error] = api.register("m", type="mt:rare", loadNow=True).errors
    assert error.endswith("label requirements of type mt:rare: [mt:rare]")


def test_set_vmodel_checks(api):
    api.register("a"), api.register("b")
    api.point("v", "a", owner="me")
    taken = 'vmodel v already exists with different owner "me"'
    for call, code, message in [
        (lambda: api.point("", "a"), "INVALID_ARGUMENT", "Must provide vModelId"),
        (
            lambda: api.point("v", ""),
            "INVALID_ARGUMENT",
            "Must provide target modelId for vmodel v",
        ),
        (lambda: api.point("w", "a", expected="b"), "FAILED_PRECONDITION", "vmodel w not found"),
        (lambda: api.point("v", "x", expected="a", owner="you"), "ALREADY_EXISTS", taken),
        (
            lambda: api.point("v", "b", expected="c"),
            "FAILED_PRECONDITION",
            "Existing target model a does not match expected c",
        ),
        (lambda: api.point("v", "x", owner="you"), "NOT_FOUND", "Target model x not found"),
        (
            lambda: api.point("v", "b", "other"),
            "ALREADY_EXISTS",
            "Target model b already exists with different attribute values",
        ),
        (lambda: api.point("v", "new", "", owner="you"), "ALREADY_EXISTS", taken),
        (lambda: api.point("w", "a", updateOnly=True), "NOT_FOUND", "vmodel w not found"),
        (lambda: api.unregister("a"), "FAILED_PRECONDITION", "Model a has referents"),
    ]:
        api.refuses(call, code, message)
    assert api.status("new").status == Model.NOT_FOUND
    assert api.point("v", "b", expected="a").activeModelId == api.id("b")
    assert api.point("v", "b", expected="a").owner == "me"


def test_another_owner_sees_nothing_and_deletes_nothing(api):
    api.auto("v", "a", owner="me")
    assert api.vstatus("v", "you") == api.vstatus("unknown") == api.vstatus("") == VModel()
    api.delete("v", "you"), api.delete("unknown"), api.delete("")
    assert api.vstatus("v").status == api.vstatus("v", "me").status == VModel.DEFINED
    api.delete("v", "me")
    assert api.vstatus("v").status == VModel.NOT_FOUND


def test_a_retarget_keeps_the_old_model_serving_until_the_new_one_is_loaded(api, mesh, tmp_path):
    assert api.auto("v", "a", loadNow=True, sync=True).activeModelStatus.status == Model.LOADED
    info = api.auto("v", "b", f"gate={tmp_path}/go")
    assert (info.status, info.targetModelStatus.status) == (VModel.TRANSITIONING, Model.LOADING)
    assert mesh.infer(api.id("v")).model_name == api.id("a")
    (tmp_path / "go").touch()
    info = api.auto("v", "b", f"gate={tmp_path}/go", sync=True)
    assert (info.status, info.activeModelId) == (VModel.DEFINED, api.id("b"))
    assert not info.HasField("targetModelStatus")
    assert mesh.infer(api.id("v")).model_name == api.id("b")
    assert api.status("a").status == Model.NOT_FOUND


def test_a_failed_retarget_leaves_the_old_model_serving_and_going_back_leaks_nothing(api, mesh):
    api.auto("v", "a", loadNow=True, sync=True)
    info = api.auto("v", "b", "fail", sync=True)
    assert info.status == VModel.TRANSITION_FAILED
    assert info.targetModelStatus.status == Model.LOADING_FAILED
    assert mesh.infer(api.id("v")).model_name == api.id("a")
    assert api.point("v", "a").status == VModel.DEFINED
    assert api.status("b").status == Model.NOT_FOUND
    api.delete("v")
    assert api.status("a").status == Model.NOT_FOUND


def test_forcing_a_pending_target_switches_at_once_and_leaks_nothing(api):
    api.auto("v", "a", loadNow=True, sync=True)
    api.auto("v", "b", "load=3600")
    info = api.auto("v", "b", "load=3600", force=True)
    assert (info.status, info.activeModelId) == (VModel.DEFINED, api.id("b"))
    api.delete("v")
    assert api.status("a").status == api.status("b").status == Model.NOT_FOUND


def test_a_vmodel_whose_model_has_no_copy_switches_at_once_and_loads_nothing(api):
    api.auto("v", "a")
    info = api.auto("v", "b")
    assert (info.activeModelId, info.activeModelStatus.status) == (api.id("b"), Model.NOT_LOADED)


def test_auto_delete_waits_for_the_last_reference_and_spares_registered_models(api):
    api.auto("v", "shared"), api.point("w", "shared")
    api.register("kept"), api.auto("x", "kept")
    api.delete("v"), api.delete("x")
    assert api.status("shared").status == Model.NOT_LOADED
    api.delete("w")
    assert api.status("shared").status == Model.NOT_FOUND
    assert api.status("kept").status == Model.NOT_LOADED


def test_racing_vmodels_on_one_model_leak_nothing(api):
    names = [f"v{n}" for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: api.auto(name, "shared"), names))
        list(pool.map(api.delete, names))
    assert api.status("shared").status == Model.NOT_FOUND


def test_a_services_vmodel_can_be_read_but_not_changed(mesh):
    info = mesh.api.getVModelStatus(pb.GetVModelStatusRequest(vModelId="declared"))
    assert (info.owner, info.activeModelStatus.status) == ("isvc", Model.LOADED)
    with pytest.raises(grpc.RpcError, match="belongs to the InferenceService"):
        mesh.api.deleteVModel(pb.DeleteVModelRequest(vModelId="declared"))
