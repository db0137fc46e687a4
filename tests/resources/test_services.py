import hashlib
import json

import pytest

from mesh.resources import Invalid, normalise, parse, warnings
from mesh.resources.specs import PINNED, RELOAD, SIZE, Policy

SECRET_KEY = "serving.kserve.io/secretKey"


def service(predictor, annotations=None, name="m"):
    metadata = {"name": name, "annotations": annotations}
    return {"kind": "InferenceService", "metadata": metadata, "spec": {"predictor": predictor}}


def model(uri="s3://bucket/path", **fields):
    return {"model": {"modelFormat": {"name": "sklearn"}, "storageUri": uri, **fields}}


def predictor(**spec):
    spec = {"modelType": {"name": "sklearn"}, **spec}
    return {"kind": "Predictor", "metadata": {"name": "m"}, "spec": spec}


def test_ids_are_those_in_modelmeshs_documentation():
    path = "sklearn/mnist-svm.joblib"
    new = model(None, storage={"key": "localMinIO", "path": path})
    old = {"sklearn": {"storage": {"path": path}}}
    assert parse(service(new)).model_id == "m__isvc-6b2eb0b8bf"
    assert parse(service(old, {SECRET_KEY: "localMinIO"})).model_id == "m__isvc-6b2eb0b8bf"
    spec = parse(predictor(path=path, storage={"s3": {"secretKey": "localMinIO"}}))
    assert (spec.model_id, spec.owner, spec.path) == ("m__ksp-7702c1b55a", "ksp", path)


def test_the_hash_orders_and_escapes_as_go_does():
    storage = {"key": "k", "schemaPath": "s", "parameters": {"z": "<é>", "a": "1"}}
    fields = model("https://host/m?a=1&b=2", storage=storage, runtime="r", protocolVersion="v2")
    fields["model"]["modelFormat"]["version"] = "1"
    hashed = (
        r'{"modelType":{"name":"sklearn","version":"1"},"path":"","storage":{"path":"m",'
        r'"schemaPath":"s","parameters":{"a":"1","type":"http","url":"https://host?a=1\u0026b=2",'
        r'"z":"\u003cé\u003e"},"key":"k"},"runtime":{"name":"r"},"protocolVersion":"v2"}'
    )
    digest = hashlib.sha1(hashed.encode()).hexdigest()
    assert parse(service(fields)).model_id == f"m__isvc-{digest[:10]}"


def test_only_a_reload_changes_the_id_of_the_same_model():
    plain = parse(service(model())).model_id
    tuned = model() | {"minReplicas": 2, "maxReplicas": 3, "canaryTrafficPercent": 10}
    assert parse(service(tuned, {SIZE: "1Mi", PINNED: "true", RELOAD: ""})).model_id == plain
    assert parse(service(model(name="", protocolVersion="", resources={}))).model_id == plain
    reloaded = {parse(service(model(), {RELOAD: text})).model_id for text in "ab"}
    assert len(reloaded | {plain}) == 3


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (service(model()), "mt:sklearn"),
        (service(model(modelFormat={"name": "onnx", "version": "1"})), "mt:onnx:1"),
        (service(model(protocolVersion="v2")), "mt:sklearn|pv:v2"),
        (service(model(runtime="r", protocolVersion="v2")), "rt:r"),
        (service(model(runtime="", name="", resources={}, protocolVersion=None)), "mt:sklearn"),
        (service({"onnx": {"storageUri": "gs://b"}}), "mt:onnx"),
        (
            service({"onnx": {"storageUri": "gs://b"}}, {"serving.kserve.io/servingRuntime": "r"}),
            "rt:r",
        ),
        (predictor(runtime={"name": "r"}), "rt:r"),
    ],
)
def test_type(manifest, expected):
    assert parse(manifest).type == expected
    assert warnings(manifest) == []


@pytest.mark.parametrize(
    ("uri", "parameters", "path"),
    [
        ("s3://b/a/m%20n.pkl", {"type": "s3", "bucket": "b"}, "a/m n.pkl"),
        ("gs://b/a/", {"type": "gcs", "bucket": "b"}, "a/"),
        ("pvc://claim/a", {"type": "pvc", "name": "claim"}, "a"),
        ("http://h:81/a/m?x=1", {"type": "http", "url": "http://h:81?x=1"}, "a/m"),
        (
            "https://acc.blob.core.windows.net/c/a/m",
            {"type": "azure", "account_name": "acc", "container": "c"},
            "a/m",
        ),
        ("file:///a/#1 m?", {"type": "file"}, "/a/#1 m?"),
        ("file://localhost/a%20b", {"type": "file"}, "/a b"),
        ("hf://org/name", {"type": "hf", "repo": "org/name"}, ""),
        ("hf://o/n:v1/onnx/m.onnx", {"type": "hf", "repo": "o/n", "revision": "v1"}, "onnx/m.onnx"),
    ],
)
def test_a_uri_becomes_parameters_and_a_path(uri, parameters, path):
    spec = parse(service(model(uri)))
    assert (json.loads(spec.key)["storage_params"], spec.path) == (parameters, path)


def test_the_uri_wins_over_parameters_and_fields_over_annotations():
    storage = {"key": "field", "parameters": {"bucket": "other", "region": "r"}}
    annotations = {SECRET_KEY: "annotation", "serving.kserve.io/schemaPath": "schema.json"}
    assert json.loads(parse(service(model(storage=storage), annotations)).key) == {
        "storage_key": "field",
        "storage_params": {"bucket": "bucket", "region": "r", "type": "s3"},
        "model_type": {"name": "sklearn"},
        "schema_path": "schema.json",
    }


def test_a_predictors_s3_block_becomes_a_key_and_a_bucket():
    spec = parse(predictor(path="p", storage={"s3": {"secretKey": "k", "bucket": "b"}}))
    key = json.loads(spec.key)
    assert (key["storage_key"], key["storage_params"]) == ("k", {"bucket": "b"})


@pytest.mark.parametrize(
    "manifest",
    [
        service(model("s3://user:hunter2@bucket/m")),
        service(model("ftp://user:hunter2@host/m")),
        service(model("https://a.blob.core.windows.net/c/m?sv=1&sig=hunter2")),
        service(model(storage={"parameters": {"endpoint_url": "https://u:hunter2@host"}})),
        service({"onnx": {"storageUri": "s3://u:hunter2@b"}, "sklearn": {"storageUri": "s3://b"}}),
        *(
            predictor(storage={"parameters": {name: "hunter2"}})
            for name in (
                *("secret_access_key", "access_key_id", "session_token", "private_key"),
                *("client_secret", "connection_string", "client_key", "token", "account_key"),
                *("headers.Authorization", "headers.X-Api-Key"),
            )
        ),
    ],
)
def test_credentials_are_refused_and_not_repeated(manifest):
    with pytest.raises(Invalid, match="storage-config entry") as refusal:
        parse(manifest)
    assert "hunter2" not in refusal.value.message


@pytest.mark.parametrize(
    ("fields", "annotations", "policy"),
    [
        ({"minReplicas": 1}, {}, Policy()),
        ({"minReplicas": 2, "maxReplicas": 4}, {}, Policy(2, 4)),
        ({"minReplicas": 3, "maxReplicas": 0}, {PINNED: "true"}, Policy(3)),
        ({"minReplicas": 0}, {PINNED: "True", SIZE: "1.5Ki"}, Policy(1, 0, 1536)),
    ],
)
def test_policy(fields, annotations, policy):
    assert parse(service(model() | fields, annotations)).policy == policy


@pytest.mark.parametrize(("given", "percent"), [(None, None), (100, None), (0, 0), ("20", 20)])
def test_canary_percent(given, percent):
    assert parse(service(model() | {"canaryTrafficPercent": given})).canary_percent == percent


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (service({}), "spec.predictor needs a model"),
        (service(model() | {"onnx": {}}), "cannot have both model and onnx"),
        (service(model(), {"serving.kserve.io/servingRuntime": "r"}), "set spec.predictor.model"),
        (service(model(None)), "model must have either storageUri or storage.path"),
        (service(model(storage={"path": "p"})), "cannot have both storageUri and storage.path"),
        (service(model("ftp://h/m")), "storageUri has the unsupported scheme 'ftp'"),
        (service(model("/models/m")), "storageUri needs a scheme"),
        (service(model("file://models/m")), "three slashes"),
        (service(model("s3:///m")), "names nothing"),
        (service(model("http://[/m")), "not a valid URI"),
        (service(model("hf://name")), "hf://owner/name"),
        (service(model(modelFormat={})), "spec.predictor.model.modelFormat.name is required"),
        (service(model(modelFormat="onnx")), "modelFormat must be a map, not text"),
        (service(model(modelFormat={"name": "a|pv:b"})), "name must not contain '|'"),
        (service(model() | {"canaryTrafficPercent": 101}), "Percent must be a whole number <= 100"),
        (service(model() | {"minReplicas": 3, "maxReplicas": 2}), "must not exceed"),
        (service(model(), {SIZE: "1 gig"}), "size] must be a quantity"),
        (service(model(), {PINNED: "maybe"}), "pinned] must be true or false"),
        (service(model(), {"serving.kserve.io/deploymentMode": "Serverless"}), "'Serverless'"),
        (service(model(), name="é" * 248), "496 bytes long; the limit is 495"),
        (predictor(path="a", storage={"path": "b"}), "Only one of spec.path and"),
        (predictor(schemaPath="a", storage={"schemaPath": "b"}), "Only one of spec.schemaPath"),
        (predictor(storage={"persistentVolumeClaim": {}}), "Claim is not supported"),
        (predictor(storage={"s3": {"secretKey": "k"}, "key": "k"}), "with any other keys"),
    ],
)
def test_refusals_name_the_object_and_the_field(manifest, cause):
    with pytest.raises(Invalid, match=f"^{manifest['kind']} '") as refusal:
        parse(manifest)
    assert cause in refusal.value.message


def test_a_refusal_points_at_the_typo_behind_it():
    with pytest.raises(Invalid, match=r"model.storageURI'; did you mean storageUri\?"):
        parse(service(model(None, storageURI="s3://b/m")))


@pytest.mark.parametrize(
    ("manifest", "warning"),
    [
        (service(model() | {"minReplica": 2}), "did you mean minReplicas?"),
        (service(model(), {"serving.kserve.io/secretkey": "k"}), f"did you mean {SECRET_KEY}?"),
        (service(model(), {"serving.kserve.io/size": "1Mi"}), f"did you mean {SIZE}?"),
        (service(model(), {SIZE: "500m"}), "did you mean M?"),
        (service(model("https://h/m?X-Amz-Signature=1")), "signed URL"),
        (service({k: {"storageUri": "s3://b"} for k in ("onnx", "xgboost")}), "onnx is ignored"),
        (predictor(path="p"), "spec.path is ignored"),
    ],
)
def test_warnings(manifest, warning):
    (found,) = warnings(manifest)
    assert warning in found


def test_a_transformer_is_kept_with_a_warning():
    manifest = service(model())
    manifest["spec"]["transformer"] = {"containers": []}
    assert "spec.transformer is ignored" in warnings(manifest)[0]
    assert "transformer" in normalise(manifest)["spec"]
