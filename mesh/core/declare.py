"""Applying and deleting resources. Each function plans one transaction."""

from typing import Literal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from mesh.core import vmodels
from mesh.core.constraints import constraints_of
from mesh.core.draft import Draft
from mesh.core.records import CopyState, Mark, Model, Resource, Urgency, VModel
from mesh.core.status import model_status
from mesh.core.view import View
from mesh.errors import Code, MeshError
from mesh.resources import normalise, parse
from mesh.resources.specs import RELOAD, ExperimentSpec, Manifest, RuntimeSpec, ServiceSpec, Spec

Action = Literal["created", "configured", "unchanged"]

# Two, so that there is still one to go back to after going back to the first.
_HISTORY = 2

# Every experiment's write touches this mark, so two cannot claim a default at once.
EXPERIMENTS = "experiments"


def apply(draft: Draft, manifest: Manifest, spec: Spec, manager: str = "") -> Action:
    table = draft.view.table_for(spec.kind)
    old = draft.get(table, spec.name)
    if old and (old.kind, old.manager) != (spec.kind, manager):
        by = f" managed by {old.manager}" if old.manager else ""
        message = f"the name {spec.name} is taken by the {old.kind}{by}: edit or delete that"
        raise MeshError(Code.ALREADY_EXISTS, message)
    encoded = Raw(msgspec.json.encode(normalise(manifest), order="sorted"))
    if old is None:
        new = Resource(spec.kind, encoded, 1, draft.now, manager)
    elif old.manifest == encoded:
        new = old
    else:
        new = replace(old, manifest=encoded, generation=old.generation + 1)

    # Derived records are checked even when the manifest is the same, which mends damaged ones.
    match spec:
        case ServiceSpec():
            new = replace(new, history=_history(draft, spec, old))
            _apply_service(draft, spec)
        case ExperimentSpec():
            _claim_names(draft, spec, changed=new != old)
    if new != old:
        draft.put(table, spec.name, new)
    if isinstance(spec, RuntimeSpec):
        sync_constraints(draft, spec.name)
    return "created" if old is None else "unchanged" if new == old else "configured"


def delete(draft: Draft, kind: str, name: str, manager: str = "") -> bool:
    view = draft.view
    table = view.table_for(kind)
    old = draft.get(table, name)
    if name not in table or (old and (old.kind != kind or manager not in ("", old.manager))):
        return False
    draft.delete(table, name)
    if table is view.services:
        vmodels.repoint(draft, name, None)
    elif table is not view.experiments:
        sync_constraints(draft, name)
    return True


def rollback(draft: Draft, name: str) -> str:
    """Returns the service's kind, as does `reload`."""
    service = _own_service(draft, name, "apply the earlier manifest there")
    current = _model_id(service.manifest)
    for earlier in service.history:
        if _model_id(earlier) not in (current, None):
            manifest = msgspec.json.decode(earlier)
            manifest["spec"].get("predictor", {}).pop("canaryTrafficPercent", None)
            apply(draft, manifest, parse(manifest))
            return service.kind
    raise MeshError(Code.FAILED_PRECONDITION, f"{name} has no earlier revision that served")


def reload(draft: Draft, name: str) -> str:
    service = _own_service(draft, name, f"set its annotation {RELOAD} to a new value there")
    manifest = service.decoded()
    manifest["metadata"].setdefault("annotations", {})[RELOAD] = f"{draft.now:.6f}"
    apply(draft, manifest, parse(manifest))
    return service.kind


def _own_service(draft: Draft, name: str, instead: str) -> Resource:
    service = draft.get(draft.view.services, name)
    if service is None:
        raise MeshError(Code.NOT_FOUND, f"there is no service named {name}")
    if service.manager:
        message = f"{name} is managed by {service.manager}, which would undo this: {instead}"
        raise MeshError(Code.FAILED_PRECONDITION, message)
    return service


def sync_constraints(draft: Draft, name: str) -> None:
    view = draft.view
    own, cluster = draft.get(view.runtimes, name), draft.get(view.cluster_runtimes, name)
    resource = own or cluster
    spec = parse(resource.decoded()) if resource else None
    if isinstance(spec, RuntimeSpec) and spec.enabled:
        if draft.get(view.constraints, name) != (constraints := constraints_of(spec)):
            draft.put(view.constraints, name, constraints)
    else:
        draft.delete(view.constraints, name)
        draft.delete(view.scales, name)


def _apply_service(draft: Draft, spec: ServiceSpec) -> None:
    view, target = draft.view, spec.model_id
    old = draft.get(view.vmodels, spec.name)
    if draft.get(view.experiments, spec.name):
        raise MeshError(Code.ALREADY_EXISTS, f"the name {spec.name} is taken by an Experiment")
    if old and spec.name not in view.services:
        raise MeshError(Code.ALREADY_EXISTS, f"the name {spec.name} is taken by a vmodel")

    # A revision that could answer keeps its traffic until its successor can.
    active = target
    if old and old.active != target and _keeps_traffic(view, old, spec):
        promoted = spec.canary_percent is None and vmodels.rely_on_loaded(draft, target)
        active = target if promoted else old.active

    urgency = Urgency.BACKGROUND if active == target else Urgency.URGENT
    model = Model(spec.type, spec.path, spec.key, spec.name, spec.policy, demand=urgency)
    vmodels.register(draft, target, model, f"the model id {target} is taken by another model")
    if (stored := draft.get(view.models, target)) and stored.policy != spec.policy:
        draft.put(view.models, target, replace(stored, policy=spec.policy))
    canary = None if active == target else spec.canary_percent
    vmodels.repoint(draft, spec.name, VModel(active, target, spec.owner, canary))


def _keeps_traffic(view: View, old: VModel, spec: ServiceSpec) -> bool:
    """A pod that is down just now must not promote a canary, nor finish a blocked rollout."""
    model = view.models.get(old.active)
    held_back = spec.canary_percent is not None and (
        old.canary_percent is not None or (model and model.measured_bytes)
    )
    underway = old.target == spec.model_id
    # A pod that has lost its lease counts for nothing in status, but may well be serving.
    loaded = any(copy.state is CopyState.LOADED for copy in view.copies_of.of(old.active).values())
    return bool(model and (held_back or underway or loaded or model_status(view, old.active).ready))


def _history(draft: Draft, spec: ServiceSpec, old: Resource | None) -> tuple[Raw, ...]:
    if old is None:
        return ()
    vmodel = draft.get(draft.view.vmodels, spec.name)
    if vmodel and vmodel.active == vmodel.target != spec.model_id:
        model = draft.view.models.get(vmodel.active)
        if (model and model.measured_bytes) or draft.view.loaded_on(vmodel.active):
            others = [raw for raw in old.history if _model_id(raw) != vmodel.active]
            return (old.manifest, *others)[:_HISTORY]
    return old.history


def earlier_revisions(service: Resource) -> list[str]:
    return [id for id in map(_model_id, service.history) if id]


def _model_id(manifest: Raw) -> str | None:
    try:
        spec = parse(msgspec.json.decode(manifest))
    except MeshError:
        return None
    return spec.model_id if isinstance(spec, ServiceSpec) else None


def _claim_names(draft: Draft, spec: ExperimentSpec, changed: bool) -> None:
    view = draft.view
    if draft.get(view.vmodels, spec.name):
        raise MeshError(Code.ALREADY_EXISTS, f"the name {spec.name} is taken by a service")
    draft.assume(view.marks, EXPERIMENTS)
    rival = view.splits.get(spec.default) if spec.default else None
    if rival and rival.name != spec.name:
        message = f"{spec.default} is already the default of the Experiment {rival.name}"
        raise MeshError(Code.ALREADY_EXISTS, message)
    if changed:
        draft.put(view.marks, EXPERIMENTS, Mark())
