"""Declares the built-in runtime, so that a user's first step is one InferenceService."""

from mesh.core import declare
from mesh.core.draft import Draft
from mesh.core.records import Mark
from mesh.resources import parse
from mesh.resources.specs import API_VERSIONS, DEFAULT, Manifest
from mesh.runtime.formats import installed

NAME = "mesh-builtin"
# The major versions that manifests written for other servers state.
_VERSIONS = {"sklearn": "01", "xgboost": "123", "lightgbm": "34", "onnx": "1", "python": "3"}


def builtin_runtime() -> Manifest:
    formats = [
        {"name": name, "version": version, "autoSelect": True}
        for name in installed()
        for version in _VERSIONS[name]
    ]
    return {
        "apiVersion": API_VERSIONS["ServingRuntime"],
        "kind": "ServingRuntime",
        "metadata": {"name": NAME, "annotations": {DEFAULT: "true"}},
        "spec": {
            "multiModel": True,
            "protocolVersions": ["grpc-v2"],
            "supportedModelFormats": formats,
            "containers": [{"name": "server", "image": "mesh", "command": ["mesh", "runtime"]}],
        },
    }


def declare_builtin(draft: Draft, manifest: Manifest) -> None:
    """Once only, so that it stays deleted. Later, its formats follow what is installed."""
    view = draft.view
    found = draft.get(view.runtimes, NAME)
    if not draft.get(view.marks, NAME):
        draft.put(view.marks, NAME, Mark())
        if NAME not in view.runtimes:
            declare.apply(draft, manifest, parse(manifest))
    elif found and DEFAULT in (stored := found.decoded())["metadata"].get("annotations", {}):
        stored["spec"]["supportedModelFormats"] = manifest["spec"]["supportedModelFormats"]
        declare.apply(draft, stored, parse(stored), found.manager)
