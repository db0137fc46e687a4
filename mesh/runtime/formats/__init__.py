"""The model formats, and how to tell which one a model has. No ML library is imported here."""

import importlib
import sys
import threading
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from mesh.errors import Code, MeshError

# Two threads that enter one package by different submodules can deadlock Python's importer.
_importing = threading.RLock()


class Format(Struct, frozen=True):
    name: str  # also that of its module here, and of its extra
    library: str
    suffixes: tuple[str, ...]
    base_bytes: int  # what the smallest model holds
    opaque: bool = True  # it may hold memory that Python cannot see

    def loader(self) -> Callable[[Path], Any]:
        module = f"{__name__}.{self.name}"
        try:
            import_library(module)
            return importlib.import_module(module).load  # type: ignore[no-any-return]
        except (ImportError, OSError) as error:
            raise MeshError(
                Code.FAILED_PRECONDITION,
                f"{self.name} models need {self.library}, which cannot be imported ({error}); "
                f"install it with: pip install 'mesh-serving[{self.name}]'",
            ) from None

    def find_file(self, path: Path) -> Path:
        """In a folder: "model" with one of our suffixes, else the only file that could be it."""
        files = _files(path)
        ours = [file for file in files if file.suffix.lower() in self.suffixes]
        ours = [file for file in ours if file.name != "model-settings.json"]
        named = [file for file in ours if file.stem == "model"]
        if named:
            return min(named, key=lambda file: self.suffixes.index(file.suffix.lower()))
        if len(ours or files) == 1:
            return (ours or files)[0]
        raise MeshError(
            Code.INVALID_ARGUMENT,
            f"cannot tell which file is the {self.name} model among {_listed(files)}; "
            f"name it model{self.suffixes[0]}",
        )

    def guess_size(self, path: Path) -> int:
        """Errs low: too high a guess would keep out a model that fits."""
        files = [self.find_file(path)]
        if self.name == "python" and path.is_dir():  # its weights are any of the other files
            files = [file for file in path.rglob("*") if file.is_file()]
        return self.base_bytes + sum(file.stat().st_size for file in files)


FORMATS = {
    format.name: format
    for format in (
        Format("sklearn", "sklearn", (".joblib", ".pkl", ".pickle"), 0, opaque=False),
        Format("xgboost", "xgboost", (".ubj", ".bst", ".json", ".xgb"), 4 << 10),
        Format("lightgbm", "lightgbm", (".txt", ".bst", ".lgb"), 16 << 10),
        Format("onnx", "onnxruntime", (".onnx", ".ort"), 64 << 10),
        Format("python", "numpy", (".py",), 16 << 10),
    )
}


class _ModelType(Struct):
    name: str | None = None


class _Key(Struct):
    model_type: _ModelType | str | None = None


def installed() -> list[str]:
    return [name for name, format in FORMATS.items() if find_spec(format.library)]


def choose(model_type: str, key: str, path: Path) -> Format:
    """By the key's `model_type`, else by the model's type, else by the file's extension."""
    name = _name_in_key(key)
    if not name and (model_type.startswith("mt:") or model_type.lower() in FORMATS):
        name = model_type.removeprefix("mt:").partition("|")[0].partition(":")[0]
    if not name:
        return _by_extension(path)
    if name.lower() not in FORMATS:
        message = f"the built-in server reads {', '.join(FORMATS)}, not {name[:200]!r}"
        raise MeshError(Code.INVALID_ARGUMENT, message)
    return FORMATS[name.lower()]


def import_library(name: str) -> None:
    if name not in sys.modules:
        with _importing:
            importlib.import_module(name)


def _name_in_key(key: str) -> str | None:
    try:
        found = msgspec.json.decode(key, type=_Key).model_type
    except msgspec.DecodeError:  # a key is any text that the model's owner likes
        return None
    return found.name if isinstance(found, _ModelType) else found


def _by_extension(path: Path) -> Format:
    files = _files(path)
    named = [file for file in files if file.stem == "model"]
    suffixes = {file.suffix.lower() for file in named or files}
    if named and ".py" in suffixes:  # the other files are its data
        return FORMATS["python"]
    if ".bst" in suffixes:  # both boosters use it, and LightGBM's is text
        with next(file for file in named or files if file.suffix.lower() == ".bst").open("rb") as f:
            return FORMATS["lightgbm" if f.read(4) == b"tree" else "xgboost"]
    fitting = [format for format in FORMATS.values() if suffixes.intersection(format.suffixes)]
    if len(fitting) != 1:
        raise MeshError(
            Code.INVALID_ARGUMENT,
            f"cannot tell the format of {_listed(files)}; set it to one of {', '.join(FORMATS)}",
        )
    return fitting[0]


def _files(path: Path) -> list[Path]:
    try:
        if path.is_file():
            return [path]
        return sorted(file for file in path.iterdir() if file.is_file() and file.name[0] != ".")
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", error)
        raise MeshError(Code.INVALID_ARGUMENT, f"cannot read {str(path)!r}: {why}") from None


def _listed(files: list[Path]) -> str:
    return ", ".join(repr(file.name) for file in files[:5]) or "an empty folder"
