"""The server's metrics for Prometheus. Those that TF Serving also has keep its names and labels."""

import contextlib
import time
from collections.abc import Iterator

import prometheus_client as prometheus
from grpc import StatusCode

_MICROSECONDS = [10 * 1.8**power for power in range(33)]  # TF Serving's buckets


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        # A Counter would get `_total` appended to TF Serving's name.
        self._requests = prometheus.Gauge(
            ":tensorflow:serving:request_count",
            "Requests that were answered.",
            ["model_name", "status"],
            registry=registry,
        )
        self._latency = prometheus.Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds from a request to its answer, if it succeeds.",
            ["model_name", "API", "entrypoint"],
            buckets=_MICROSECONDS,
            registry=registry,
        )
        self._call_seconds = prometheus.Histogram(
            "dtx_call_seconds",
            "The time of a call of the model.",
            buckets=[each / 1e6 for each in _MICROSECONDS],
            registry=registry,
        )
        self._requests_in_call = prometheus.Histogram(
            "dtx_requests_per_call",
            "How many requests share a call of the model.",
            buckets=[2**power for power in range(11)],
            registry=registry,
        )
        self.pending = prometheus.Gauge(
            "dtx_pending_requests", "Requests that are not answered yet.", registry=registry
        )
        self.version = prometheus.Gauge(
            "dtx_served_version", "The version that is served, or -1.", registry=registry
        )

    def count_request(self, api: str, entrypoint: str, code: StatusCode, seconds: float) -> None:
        self._requests.labels(self._model_name, code.name).inc()
        if code is StatusCode.OK:
            self._latency.labels(self._model_name, api, entrypoint).observe(seconds * 1e6)

    @contextlib.contextmanager
    def counting_call(self, requests: int) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._call_seconds.observe(time.perf_counter() - start)
        self._requests_in_call.observe(requests)

    def as_text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
