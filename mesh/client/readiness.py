"""Whether an object's status says that its latest spec has taken effect."""

from mesh.client.messages import Object


def condition(obj: Object, name: str = "Ready") -> Object:
    """The condition of that name in any case, or an empty one."""
    conditions = obj.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"].lower() == name.lower()), {})


def unmet(obj: Object, name: str = "Ready", wanted: bool = True) -> str:
    """Why the wait for a condition is not over, or "" if it is."""
    status = obj.get("status", {})
    generation = obj["metadata"].get("generation")
    if status.get("observedGeneration", generation) != generation:
        return "its status is of an earlier generation"
    found = condition(obj, name)
    if found.get("status") != str(wanted):
        return _cause(found) or f"{name} is {found.get('status', 'not reported')}"
    # During a rollout it is the old revision that makes a service Ready.
    model = status.get("modelStatus", status)
    transition = model.get("transitionStatus", "UpToDate")
    if wanted and transition != "UpToDate":
        cause = _cause(model.get("lastFailureInfo", {}))
        return f"the previous revision is serving ({cause or transition})"
    return ""


def _cause(report: Object) -> str:
    return ": ".join(filter(None, (report.get("reason"), report.get("message"))))
