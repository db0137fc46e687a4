import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import ROOT, models
from tests.support.builtin import arrays, body, request
from tests.support.manifests import service
from tests.support.mesh import Up

ROWS = np.array(models.IRIS_ROWS, np.float32)


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)  # where the custom runtime's manifest says to start
        up = Up(tmp_path_factory.mktemp("up"))
    with up:
        yield up


def sklearn_answers(folder):
    own = models.iris(folder / "model.joblib")
    return {"predict": own.predict(ROWS)[:, None], "predict_proba": own.predict_proba(ROWS)}


def xgboost_answers(folder):
    own = models.iris_xgboost(folder / "model.ubj")
    return {"predict": own.predict(ROWS)[:, None], "predict_proba": own.predict_proba(ROWS)}


def lightgbm_answers(folder):
    return {"predict": models.iris_lightgbm(folder / "model.txt").predict(ROWS)}


def onnx_answers(folder):
    label, probabilities = models.iris_onnx(folder / "model.onnx").run(None, {"X": ROWS})
    return {"label": label, "probabilities": probabilities}


@pytest.mark.parametrize(
    "train", [sklearn_answers, xgboost_answers, lightgbm_answers, onnx_answers]
)
def test_answers_by_grpc_and_rest_equal_the_librarys_own(mesh, tmp_path, train):
    name, wanted = train.__name__.removesuffix("_answers"), train(tmp_path)
    mesh.client.apply(service(name, tmp_path, format=name))
    mesh.ready(name)
    status, by_rest = mesh.rest(f"/v2/models/{name}/infer", body(wanted, X=ROWS))
    assert status == 200, by_rest
    for found in map(arrays, [by_rest, mesh.oip.ModelInfer(request(name, wanted, X=ROWS))]):
        assert list(found) == list(wanted)
        for output, array in wanted.items():
            assert_array_equal(found[output], array, strict=True)
    assert mesh.rest(f"/v2/models/{name}/infer", body(X=ROWS[:, :3]))[0] == 400
    assert mesh.rest(f"/v2/models/{name}")[1]["platform"] == name


@pytest.mark.parametrize(
    ("example", "name", "wanted"),
    [
        ("custom_runtime", "parabola", {"y": [1, 3, 9]}),
        ("python_model", "tone", {"score": [2.5, -2], "tone": ["sweet", "sour"]}),
    ],
)
def test_the_examples_run_as_their_manifests_say(mesh, example, name, wanted):
    folder = ROOT / "examples" / example
    mesh.cli("apply", "-f", folder / "manifests.yaml")
    answer = json.loads(mesh.cli("infer", name, "-f", folder / "request.json").stdout)
    assert {output["name"]: output["data"] for output in answer["outputs"]} == wanted
