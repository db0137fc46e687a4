"""Trains the quick start's model, and saves it beside this file."""

from pathlib import Path

import joblib
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

iris = load_iris()
model = LogisticRegression(max_iter=1000).fit(iris.data, iris.target_names[iris.target])
joblib.dump(model, Path(__file__).with_name("model.joblib"))
