"""What each kind shows in a table. Any field may be missing, as when a record cannot be read."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from mesh.cli.terminal import age, size
from mesh.client.messages import Object
from mesh.client.readiness import condition
from mesh.resources.services import FRAMEWORKS

Column = Callable[[Object], object]


def dig(value: Any, path: str, default: Any = "") -> Any:
    for key in path.split("."):
        if not isinstance(value, dict) or key not in value:
            return default
        value = value[key]
    return value


def _field(path: str) -> Column:
    return lambda obj: dig(obj, path)


def _bytes(path: str) -> Column:
    return lambda obj: size(count) if (count := dig(obj, path)) else ""


def _format(entry: Object) -> str:
    return ":".join(str(entry[key]) for key in ("name", "version") if entry.get(key))


def _formats(obj: Object) -> str:
    entries = dig(obj, "spec.supportedModelFormats", [])
    return ",".join(dict.fromkeys(entry["name"] for entry in entries))


def _service_format(obj: Object) -> str:
    predictor = dig(obj, "spec.predictor", {})
    old_syntax = next((name for name in FRAMEWORKS if name in predictor), "")
    return _format(dig(predictor, "model.modelFormat", {})) or old_syntax


def _rollout(obj: Object) -> str:
    traffic = dig(obj, "status.components.predictor.traffic", [])
    canary = next((each for each in traffic if each.get("latestRevision")), None)
    transition = str(dig(obj, "status.modelStatus.transitionStatus"))
    if canary and len(traffic) > 1:
        return f"{transition} (canary {canary.get('percent', 0)}%)"
    return transition


def _split(obj: Object) -> str:
    candidates = dig(obj, "status.candidates", [])
    return ",".join(f"{each['name']}={each['percent']:.3g}%" for each in candidates)


def _age(obj: Object) -> str:
    created = dig(obj, "metadata.creationTimestamp")
    return age(datetime.fromisoformat(created).timestamp()) if created else ""


def _reason(obj: Object) -> str:
    ready = condition(obj)
    if ready.get("status") != "True" or ready.get("message"):  # as of a degraded experiment
        return str(ready.get("reason", ""))
    status = obj["status"]
    return str(dig(status.get("modelStatus", status), "lastFailureInfo.reason"))


_RUNTIME: dict[str, Column] = {
    "PODS": lambda obj: f"{dig(obj, 'status.readyPods', 0)}/{dig(obj, 'status.wantedPods', '?')}",
    "FORMATS": _formats,
}
_COLUMNS: dict[str, dict[str, Column]] = {
    "InferenceService": {
        "FORMAT": _service_format,
        "STATE": _field("status.modelStatus.states.activeModelState"),
        "COPIES": _field("status.modelStatus.copies.totalCopies"),
        "ROLLOUT": _rollout,
    },
    "Predictor": {
        "FORMAT": lambda obj: _format(dig(obj, "spec.modelType", {})),
        "STATE": _field("status.activeModelState"),
        "COPIES": _field("status.totalCopies"),
        "ROLLOUT": _field("status.transitionStatus"),
    },
    "Experiment": {
        "SPLIT": _split,
        "DEFAULT": _field("spec.default"),
        "MIRROR": _field("spec.mirror.name"),
    },
    "ServingRuntime": _RUNTIME,
    "ClusterServingRuntime": _RUNTIME,
    "Model": {
        "TYPE": _field("spec.type"),
        "STATE": _field("status.state"),
        "COPIES": lambda obj: len(dig(obj, "status.copies", [])),
        "SIZE": _bytes("status.sizeBytes"),
    },
    "VModel": {
        "OWNER": _field("spec.owner"),
        "ACTIVE": _field("spec.activeModelId"),
        "TARGET": _field("spec.targetModelId"),
        "ROLLOUT": _field("status.transitionStatus"),
    },
    "Pod": {
        "RUNTIME": _field("spec.runtime"),
        "STATE": _field("status.state"),
        "MODELS": _field("status.models"),
        "USED": _bytes("status.usedBytes"),
        "CAPACITY": _bytes("status.capacityBytes"),
    },
}


def columns(kind: str, wide: bool) -> dict[str, Column]:
    return {
        "NAME": _field("metadata.name"),
        "READY": lambda obj: condition(obj).get("status", ""),
        **_COLUMNS[kind],
        "REASON": _reason,
        "AGE": _age,
        **({"MESSAGE": lambda obj: condition(obj).get("message", "")} if wide else {}),
    }
