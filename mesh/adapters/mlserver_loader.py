"""Runs inside MLServer, not the mesh: imports a model's own code apart from that of other models.

Left alone, MLServer imports every model's `model.py` into one module object, so the last model
replaces the globals of the others, and all of them share the first `helpers.py`. The adapter names
an attribute of this module as the implementation instead. That name spells out the model's folder
and its real class, and each look-up imports fresh modules.
"""

import importlib
import json
import os
import sys
from pathlib import Path

_MARK = "__mesh_shipped__"  # kept on the modules, as MLServer reloads this one before each use


def __getattr__(name: str) -> object:
    if not name.startswith("x"):
        raise AttributeError(name)
    folder, named = json.loads(bytes.fromhex(name[1:]))
    implementation = named or os.environ.get("MLSERVER_MODEL_IMPLEMENTATION", "")
    try:
        # A class that the runtime names is the runtime's own, if it has one.
        return _import(Path(folder), implementation, ahead=bool(named))
    except (ImportError, AttributeError, ValueError) as error:
        # MLServer would report these as a failure to import this module.
        raise RuntimeError(
            f"cannot import the implementation {implementation!r}, as named by"
            f" model-settings.json or MLSERVER_MODEL_IMPLEMENTATION: {error}"
        ) from error


def _import(folder: Path, implementation: str, ahead: bool) -> object:
    module, _, attribute = implementation.replace(":", ".").rpartition(".")
    shipped = {entry.name.partition(".")[0] for entry in folder.iterdir()}
    for name in _modules_under(shipped | {module.partition(".")[0]}):
        if _MARK in getattr(sys.modules[name], "__dict__", ()):
            del sys.modules[name]  # the model that it came with keeps it alive

    wrote_nothing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0 if ahead else len(sys.path), str(folder))
    try:
        return getattr(importlib.import_module(module), attribute)
    finally:
        for name in _modules_under(shipped):
            if _comes_from(sys.modules[name], folder):
                setattr(sys.modules[name], _MARK, True)
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = wrote_nothing
        for path in list(sys.path_importer_cache):  # the folder may next hold other files
            if _is_within(path, folder):
                del sys.path_importer_cache[path]


def _modules_under(packages: "set[str]") -> "list[str]":
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def _comes_from(module: object, folder: Path) -> bool:
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(place and _is_within(place, folder) for place in places)


def _is_within(path: str, folder: Path) -> bool:
    return f"{path}{os.sep}".startswith(f"{folder}{os.sep}")
