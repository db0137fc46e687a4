"""What models of rows and features share: one table in, and an output for each method.

Names and shapes are MLServer's: any name for the input, `predict` by default, and a column
where the library gives a vector.
"""

import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from mesh.runtime.arrays import as_tensor, as_text, datatype_of
from mesh.runtime.formats import import_library
from mesh.runtime.model import Array, Model, Query, TensorSpec, invalid, unknown

# The methods that a request can name as outputs. The first that a model has is its default.
_METHODS = (
    "predict",
    "transform",
    "predict_proba",
    "predict_log_proba",
    "decision_function",
    "score_samples",
)


class Tabular(Model):
    concurrency = min(os.cpu_count() or 1, 8)
    takes_text = False
    takes_only_text = False
    takes_frames = False
    max_rank = 2
    score_datatype = "FP64"

    def __init__(
        self,
        methods: dict[str, Callable[[Any], Any]],
        width: int | None,
        columns: Sequence[str] = (),
        labels: Any = None,
    ) -> None:
        self._methods = methods
        self._width = width
        self._columns = columns
        self._labels = labels

    @property
    def inputs(self) -> Sequence[TensorSpec]:  # type: ignore[override]
        if self._width is None:
            return [TensorSpec("input-0", "BYTES" if self.takes_text else "FP64", None)]
        return [TensorSpec("input-0", "FP64", (-1, self._width))]

    @property
    def outputs(self) -> Sequence[TensorSpec]:  # type: ignore[override]
        specs = {name: TensorSpec(name, self.score_datatype, (-1, -1)) for name in self._methods}
        if self._labels is not None and "predict" in specs:
            datatype = datatype_of(as_tensor("predict", self._labels))
            specs["predict"] = TensorSpec("predict", datatype, (-1, -1))
        return list(specs.values())

    def predict(self, query: Query) -> dict[str, Any]:
        table = self._table(query.inputs)
        outputs = {}
        for name in query.outputs or list(self._methods)[:1]:
            if name not in self._methods:
                raise unknown("output", name, self._methods)
            # An estimator with copy=False would spoil the table for the next method.
            found = self._methods[name](table.copy() if len(query.outputs) > 1 else table)
            array = np.asarray(found.toarray() if hasattr(found, "toarray") else found)
            outputs[name] = array.reshape(-1, 1) if array.ndim == 1 else array
        return outputs

    def _table(self, inputs: dict[str, Array]) -> Any:
        for name, array in inputs.items():
            if array.dtype.kind == "O" and not self.takes_text:
                raise invalid(f"input {name[:200]!r} is BYTES, but the model takes numbers")
        if len(inputs) != 1:
            return self._from_columns(inputs)
        [(name, array)] = inputs.items()
        if len(self._columns) == 1 and name == self._columns[0]:
            return self._from_columns(inputs)
        if self._width is None:
            if array.dtype.kind == "O" and array.shape[1:] == (1,):  # documents, as a column
                array = array.ravel()
            elif array.dtype.kind != "O" and self.takes_only_text:
                raise invalid(f"input {name[:200]!r} must be BYTES: the model takes text")
        elif array.shape[1:2] != (self._width,) or not len(array) or array.ndim > self.max_rank:
            raise invalid(
                f"input {name[:200]!r} must have shape [rows, {self._width}], "
                f"not {list(array.shape)}"
            )
        return as_text(name, array)

    def _from_columns(self, inputs: dict[str, Array]) -> Any:
        if not self._columns or not inputs:
            raise invalid(f"the model takes one input, not {len(inputs)}")
        for name in inputs.keys() - self._columns:
            raise unknown("input", name, self._columns)
        rows = next(iter(inputs.values())).size
        for name in self._columns:
            if name not in inputs:
                raise invalid(f"input {name!r} is missing")
            if inputs[name].shape not in ((rows,), (rows, 1)):
                raise invalid(f"input {name!r} must be a column, as long as the others")
        columns = {name: as_text(name, inputs[name]).ravel() for name in self._columns}
        if not (self.takes_frames and find_spec("pandas")):
            return np.column_stack(list(columns.values()))
        import_library("pandas")
        return __import__("pandas").DataFrame(columns)


def methods_of(estimator: Any) -> dict[str, Callable[[Any], Any]]:
    return {name: getattr(estimator, name) for name in _METHODS if hasattr(estimator, name)}
