"""Prometheus metrics, read from the server's own counts at each scrape."""

from collections.abc import Iterator

from prometheus_client import REGISTRY, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mesh.errors import Code
from mesh.runtime.lanes import Workers
from mesh.runtime.service import Service


def serve_metrics(service: Service, workers: Workers, host: str, port: int) -> int:
    """Returns the port that it bound."""
    REGISTRY.register(_Counts(service, workers))
    server, _ = start_http_server(port, host)
    return server.server_port


class _Counts(Collector):
    def __init__(self, service: Service, workers: Workers) -> None:
        self._service = service
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        shelf, workers = self._service.shelf, self._workers
        for family, name, meaning, value in (
            (GaugeMetricFamily, "models", "Models loaded", len(shelf.lanes)),
            (GaugeMetricFamily, "used_bytes", "Memory that models hold", shelf.used_bytes),
            (GaugeMetricFamily, "capacity_bytes", "Memory for models", shelf.capacity_bytes),
            (GaugeMetricFamily, "running_batches", "Batches running now", workers.running),
            (CounterMetricFamily, "loads", "Loads that succeeded", shelf.loads),
            (CounterMetricFamily, "load_failures", "Loads that failed", shelf.failed_loads),
            (CounterMetricFamily, "batches", "Batches run", workers.batches),
            (CounterMetricFamily, "batched_requests", "Requests in those batches", workers.calls),
        ):
            yield family(f"mesh_runtime_{name}", meaning, value)
        requests = CounterMetricFamily("mesh_runtime_requests", "Inference calls", labels=["code"])
        for code, count in {Code.OK: 0, **self._service.answers}.items():
            requests.add_metric([code.name], count)
        yield requests
