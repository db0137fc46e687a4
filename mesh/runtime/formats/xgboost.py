"""XGBoost models, saved by `save_model`. Each answers as the class that saved it would."""

import json
from pathlib import Path
from typing import Any

import xgboost

from mesh.runtime.formats import FORMATS
from mesh.runtime.formats.tabular import Tabular, methods_of


def load(file: Path) -> Tabular:
    # From bytes, because given a path XGBoost trusts its extension.
    saved = bytearray(file.read_bytes())
    if not saved:
        raise ValueError("the file is empty")
    booster = xgboost.Booster({"nthread": 1}, model_file=saved)
    columns, width = booster.feature_names or (), booster.num_features()
    saved_by = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
    labels = None
    if saved_by:
        wrapper = xgboost.XGBClassifier if saved_by == "classifier" else xgboost.XGBRegressor
        estimator = wrapper(n_jobs=1)
        booster.set_attr(scikit_learn=None)  # or a ranker would be refused
        estimator.load_model(booster.save_raw())
        booster, methods = estimator.get_booster(), methods_of(estimator)
        labels = getattr(estimator, "classes_", None)
    else:

        def predict(table: Any) -> Any:
            return booster.predict(xgboost.DMatrix(table, nthread=1))

        methods = {"predict": predict}
    booster.feature_names = None  # columns are in order by the time that it sees them
    model = Tabular(methods, width, columns, labels)
    model.batchable = True
    model.score_datatype = "FP32"
    # Measured at 0.7 times the binary form for shallow trees, and 1.5 times for deep ones.
    model.size_bytes = FORMATS["xgboost"].base_bytes + len(booster.save_raw()) * 3 // 2
    return model
