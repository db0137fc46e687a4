"""ONNX models, run on the CPU by ONNX Runtime."""

import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from mesh.runtime.arrays import as_text
from mesh.runtime.formats import FORMATS
from mesh.runtime.model import Model, Query, TensorSpec, invalid, reason, unknown
from mesh.tensors.layout import DATATYPES

_DATATYPES = {f"tensor({name.lower()})": name for name in DATATYPES} | {
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
    "tensor(string)": "BYTES",
}
# A classifier's ZipMap: each row's scores by class.
_SCORE_MAPS = ("seq(map(int64,tensor(float)))", "seq(map(string,tensor(float)))")
# How a tensor that is stored in another file begins to name it.
_EXTERNAL = b"\n\x08location\x12"


class _Onnx(Model):
    strict = True
    concurrency = min(os.cpu_count() or 1, 8)

    def __init__(self, session: Any) -> None:
        self._session = session
        self.inputs = [_spec(node, "input") for node in session.get_inputs()]
        self.outputs = [_spec(node, "output") for node in session.get_outputs()]
        self._is_map = {node.name: node.type in _SCORE_MAPS for node in session.get_outputs()}
        # A free first dimension proves nothing: the graph may sum or sort along it.
        self.batchable = session.get_modelmeta().custom_metadata_map.get("batchable") == "true"

    def predict(self, query: Query) -> dict[str, Any]:
        names = list(query.outputs or self._is_map)
        for name in names:
            if name not in self._is_map:
                raise unknown("output", name, self._is_map)
        inputs = {name: as_text(name, array) for name, array in query.inputs.items()}
        try:
            values = self._session.run(names, inputs)
        except (InvalidArgument, Fail, RuntimeException) as error:
            # The graph was checked when it loaded, so it is this input that a node refuses.
            raise invalid(reason(error)) from None
        return {
            name: _scores(value) if self._is_map[name] else value
            for name, value in zip(names, values, strict=True)
        }


def load(file: Path) -> Model:
    options = onnxruntime.SessionOptions()
    # Or each model would have a thread pool, and an arena that only grows.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4  # errors reach the caller
    model = _Onnx(onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]))
    model.size_bytes = FORMATS["onnx"].base_bytes + _weights_bytes(file)
    return model


def _weights_bytes(file: Path) -> int:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as graph:
        # Measured at 1.1 times the file for tensors, and 6 times for trees.
        size = len(graph) * 6 if graph.find(b"TreeEnsemble") >= 0 else len(graph) * 11 // 10
        if graph.find(_EXTERNAL) < 0:
            return size
        beside = (other for other in file.parent.iterdir() if other != file and other.is_file())
        named = (other for other in beside if graph.find(os.fsencode(other.name)) >= 0)
        return size + sum(other.stat().st_size for other in named)


def _scores(rows: list[dict[Any, float]]) -> Any:
    return np.array([list(row.values()) for row in rows], np.float32)


def _spec(node: Any, role: str) -> TensorSpec:
    if role == "output" and node.type in _SCORE_MAPS:
        return TensorSpec(node.name, "FP32", (-1, -1))
    if node.type not in _DATATYPES:
        raise TypeError(f"{role} {node.name!r} is a {node.type}, which cannot be served")
    # ONNX Runtime describes a scalar and a tensor of unknown rank alike.
    shape = tuple(size if isinstance(size, int) else -1 for size in node.shape)
    return TensorSpec(node.name, _DATATYPES[node.type], shape or None)
