"""What a gateway measures. The `modelmesh_` names are the ones that existing dashboards query."""

from mesh.telemetry.metrics import MESSAGE_BYTES, Counter, Gauge, Histogram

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
