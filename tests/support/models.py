"""Real models of each format, trained and saved in a moment.

Each function writes the file `path`, making its folder, and returns the library's own model.
Different seeds give different answers. All but `python_model` take rows like `IRIS_ROWS`.
"""

import functools
import textwrap
from pathlib import Path

import numpy as np

# One flower of each species.
IRIS_ROWS = [[5.1, 3.5, 1.4, 0.2], [5.9, 3.0, 4.2, 1.5], [6.7, 3.0, 5.2, 2.3]]


def iris_data(seed=0):
    """A resample of the iris data. The seed also rotates the labels."""
    features, labels = _iris_data()
    chosen = np.random.default_rng(seed).integers(len(labels), size=len(labels))
    return features[chosen], (labels[chosen] + seed) % 3


def sklearn_model(path, estimator):
    import joblib

    joblib.dump(estimator, _file(path))
    return estimator


def iris(path, seed=0):
    """A logistic regression, as "model.joblib". Seed 0 predicts 0, 1, 2 for `IRIS_ROWS`."""
    return sklearn_model(path, _logistic_regression(seed))


def iris_xgboost(path, seed=0, trees=5):
    """An XGBClassifier, as "model.ubj" or "model.json"."""
    from xgboost import XGBClassifier

    model = XGBClassifier(n_estimators=trees, n_jobs=1).fit(*iris_data(seed))
    model.save_model(_file(path))
    return model


def iris_lightgbm(path, seed=0, trees=5):
    """A Booster, as "model.txt"."""
    import lightgbm

    settings = {"objective": "multiclass", "num_class": 3, "verbose": -1, "num_threads": 1}
    model = lightgbm.train(settings, lightgbm.Dataset(*iris_data(seed)), trees)
    model.save_model(_file(path))
    return model


def iris_onnx(path, seed=0, zipmap=False):
    """An InferenceSession, as "model.onnx": FP32 `X` gives `label` and `probabilities`."""
    from onnxruntime import InferenceSession
    from skl2onnx import to_onnx

    sample = np.array(IRIS_ROWS, np.float32)
    graph = to_onnx(_logistic_regression(seed), sample, options={"zipmap": zipmap})
    _file(path).write_bytes(graph.SerializeToString())
    return InferenceSession(path, providers=["CPUExecutionProvider"])


def python_model(folder, source, **helpers):
    """Writes `source` as model.py, and each helper as a module of that name. Returns the folder."""
    for name, text in {"model": source, **helpers}.items():
        _file(Path(folder, f"{name}.py")).write_text(textwrap.dedent(text))
    return Path(folder)


@functools.cache
def _iris_data():
    from sklearn.datasets import load_iris

    return load_iris(return_X_y=True)


def _logistic_regression(seed):
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(max_iter=500).fit(*iris_data(seed))


def _file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)
