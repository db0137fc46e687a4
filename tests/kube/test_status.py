import pytest

from mesh.kube import status as statuses
from mesh.kube.config import Config, parse_config
from mesh.kube.declared import declare, is_from, reflects, runtime_for
from tests.support.kube import service
from tests.support.manifests import runtime

ISVC = "InferenceService"


def declared(manifest, uid="u", generation=1):
    return declare(
        manifest | {"metadata": manifest["metadata"] | {"uid": uid, "generation": generation}}
    )


def stored(version, manager="kubernetes"):
    metadata = version.manifest["metadata"] | {"managedFields": [{"manager": manager}]}
    return version.manifest | {"metadata": metadata, "status": {}}


def status(ready, reason, active="Loaded", target="", failure=None):
    model = {"states": {"activeModelState": active, "targetModelState": target}}
    model |= {"lastFailureInfo": {"reason": failure, "message": "m"}} if failure else {}
    condition = {"type": "Ready", "status": ready, "reason": reason, "message": "m"}
    return {"conditions": [condition], "modelStatus": model}


def test_the_registry_reflects_only_the_version_that_it_was_given():
    manifest = service("s", "s3://b/m")
    first = declared(manifest)
    reloaded = service("s", "s3://b/m", annotations={"serving.mesh.dev/reload": "1"})
    assert reflects(stored(first), first)
    assert not reflects(stored(first), declared(manifest, generation=3))  # edited and put back
    assert not reflects(stored(first), declared(reloaded))
    assert not reflects(stored(first, manager="someone"), first)
    assert is_from(stored(first), declared(manifest, generation=3).source)
    assert not is_from(stored(first), declared(manifest, uid="u2").source)


def test_what_is_kserves_is_not_ours():
    serverless = {"serving.kserve.io/deploymentMode": "Serverless"}
    assert declared(service("s", "s3://b/m", annotations=serverless)) is None
    assert declared(runtime("r", multiModel=False, containers=[])) is None


def test_a_runtime_counts_for_a_service_unless_it_is_disabled_or_hidden():
    named = declared(service("s", "s3://b/m", runtime="r")).spec
    cluster = declared(runtime("r", kind="ClusterServingRuntime"))
    assert runtime_for(named, [cluster]) is cluster
    assert runtime_for(named, [declared(runtime("r", disabled=True)), cluster]) is None
    assert runtime_for(named, [declared(runtime("r", containers=[]))]).problem
    assert runtime_for(declared(service("s", "s3://b/m")).spec, [cluster]) is cluster
    assert runtime_for(declared(service("s", "s3://b/m", "onnx")).spec, [cluster]) is None


def test_a_runtime_that_is_on_its_way_is_not_blamed():
    blamed = status("False", "RuntimeNotRecognized", "FailedToLoad", failure="RuntimeNotRecognized")
    corrected = statuses.awaiting_runtime(ISVC, blamed, "m")
    assert corrected == status("False", "RuntimeUnhealthy", "Pending", failure="RuntimeUnhealthy")
    assert statuses.blames_runtime(ISVC, blamed)

    edited = status("True", "Loaded", target="FailedToLoad", failure="NoSupportingRuntime")
    model = statuses.awaiting_runtime(ISVC, edited, "m")["modelStatus"]
    assert model["states"] == {"activeModelState": "Loaded", "targetModelState": "Pending"}
    assert model["transitionStatus"] == "InProgress"


def test_urls_exist_only_while_ready():
    assert "url" not in statuses.with_urls(ISVC, status("False", "Loading"), Config(), "n")
    secure, _ = parse_config("tls: {secretName: t}")
    shown = statuses.with_urls(ISVC, status("True", "Loaded"), secure, "n")
    assert shown["url"] == "grpc://modelmesh-serving.n:8033"
    assert shown["components"]["predictor"]["restUrl"] == "https://modelmesh-serving.n:8008"


def test_a_conditions_time_moves_only_when_its_status_does():
    first = statuses.with_times(status("True", "Loaded"), {}, "1")
    times = [
        statuses.with_times(later, first, "2")["conditions"][0]["lastTransitionTime"]
        for later in (status("True", "Standby"), status("False", "Loading"))
    ]
    assert times == ["1", "2"]


def test_a_reason_that_kserves_schema_lacks_stays_in_the_condition():
    shown = statuses.for_kserve(ISVC, status("False", "NoRoom", failure="NoRoom"))
    assert shown == status("False", "NoRoom", failure="ModelLoadFailed")


@pytest.mark.parametrize(
    ("before", "after", "event"),
    [
        ({}, status("False", "Loading"), None),
        (status("False", "Loading"), status("True", "Loaded"), ("Normal", "Ready")),
        (status("True", "Loaded"), status("True", "Standby"), None),
        (status("True", "Loaded"), status("False", "NoRoom"), ("Warning", "NoRoom")),
        (status("True", "Loaded"), status("True", "InvalidSpec"), ("Warning", "InvalidSpec")),
    ],
)
def test_events_mark_what_a_user_would_want_to_know(before, after, event):
    news = statuses.news(before, after)
    assert (news and news[:2]) == event
