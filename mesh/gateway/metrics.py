"""What a gateway measures. The `modelmesh_` names are the ones that existing dashboards query."""

from mesh.errors import Code
from mesh.telemetry.metrics import MESSAGE_BYTES, Counter, Deferred, Gauge, Histogram

_CALL = ("method", "code")

REQUESTS = Histogram("modelmesh_api_request_milliseconds", "Inference calls.", labels=_CALL)
REQUEST_SIZE = Histogram("modelmesh_request_size_bytes", "Bytes per call.", MESSAGE_BYTES, _CALL)
RESPONSE_SIZE = Histogram("modelmesh_response_size_bytes", "Bytes per call.", MESSAGE_BYTES, _CALL)
BY_MODEL = Counter(
    "mesh_model_requests_total", "Inference calls, by the name asked for.", ("model", "code")
)
LOOKUPS = Counter(
    "mesh_cache_lookups_total", "Whether a call was routed to a loaded copy at first.", ("result",)
)
RETRIES = Counter("mesh_retries_total", "Calls that were routed again.", ("cause",))
MIRRORED = Counter(
    "mesh_mirrored_total", "Copies of calls for an experiment's mirror.", ("result",)
)
PARKED = Gauge("mesh_parked_requests", "Calls that are waiting for a pod.")
IN_FLIGHT = Gauge("mesh_requests_in_flight", "Calls in the gateway, parked ones too.")


def _record(call: tuple[str, Code, float, int, int, str, bool]) -> None:
    method, code, took_ms, bytes_in, bytes_out, name, hit = call
    labels = (method.rpartition("/")[2], code.name)
    REQUESTS.observe(took_ms, labels)
    REQUEST_SIZE.observe(bytes_in, labels)
    RESPONSE_SIZE.observe(bytes_out, labels)
    if name:  # it resolved, so callers cannot invent series
        BY_MODEL.inc((name, labels[1]))
        LOOKUPS.inc(("hit" if hit else "miss",))


FINISHED = Deferred(_record)
