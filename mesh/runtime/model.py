"""What the server needs from a loaded model, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from mesh.errors import Code, MeshError

Array = np.ndarray[Any, Any]


class TensorSpec(Struct, frozen=True):
    name: str
    datatype: str
    shape: tuple[int, ...] | None  # -1 stands for any size, and None for any shape


class Query(Struct, frozen=True, gc=False):
    """One request, or several with their rows joined. BYTES elements are `bytes`."""

    inputs: dict[str, Array]
    outputs: tuple[str, ...]  # empty for the model's default
    parameters: dict[str, Any]


class Model(ABC):
    platform = ""
    inputs: Sequence[TensorSpec] = ()
    outputs: Sequence[TensorSpec] = ()
    # Requests must match `inputs` in name, datatype and shape.
    strict = False
    # Row i of every output depends on row i of the inputs alone.
    batchable = False
    # How many threads may be in `predict` at once.
    concurrency = 1
    # `predict` only computes, so the time that it last took is a guide to the next.
    steady = True
    size_bytes = 0
    # How many entries of `sys.modules` are its own code and not a library's.
    own_modules = 0

    @abstractmethod
    def predict(self, query: Query) -> Mapping[str, Any]:
        """Arrays by name. A `ValueError` blames the request."""

    def close(self) -> None:  # noqa: B027
        """Lets go of whatever dropping the last reference would not."""


def invalid(message: str) -> MeshError:
    return MeshError(Code.INVALID_ARGUMENT, message)


def unknown(what: str, name: str, known: Iterable[str]) -> MeshError:
    return invalid(f"the model has no {what} {name[:200]!r}; it has {', '.join(known)}")


def reason(error: BaseException) -> str:
    """Short enough for a gRPC status, and without the native stack that XGBoost appends."""
    text = str(error).partition("\nStack trace:")[0].strip()[:1000]
    if not isinstance(error, MeshError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text.encode(errors="replace").decode()
