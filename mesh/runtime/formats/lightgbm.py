"""LightGBM models, saved as text by `save_model`."""

from functools import partial
from pathlib import Path

import lightgbm

from mesh.runtime.formats import FORMATS
from mesh.runtime.formats.tabular import Tabular


def load(file: Path) -> Tabular:
    # Reading as text undoes CRLF, which would put every tree at the wrong offset.
    text = file.read_text(encoding="utf-8-sig")
    if "\nend of trees" not in text:
        raise ValueError("it is cut short, or is not a LightGBM text model")
    # Given the trees' offsets, LightGBM parses in parallel, and aborts the process on an error.
    header, found, rest = text.partition("\ntree_sizes=")
    booster = lightgbm.Booster(model_str=header + rest[rest.find("\n") :] if found else text)
    predict = partial(booster.predict, num_threads=1)
    model = Tabular({"predict": predict}, booster.num_feature(), booster.feature_name())
    model.batchable = True
    # Measured at 1.5 times the text for shallow trees, and 0.8 times for deep ones.
    model.size_bytes = FORMATS["lightgbm"].base_bytes + len(text) * 3 // 2
    return model
