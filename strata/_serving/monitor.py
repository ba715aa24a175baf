"""The access log, and the metrics for Prometheus. Neither holds any text of a prompt or a reply."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from urllib.parse import quote

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from strata._serving.dispatch import MODEL_PATHS, Request, Response
from strata._serving.run import Outcome
from strata._serving.status import Status

logger = logging.getLogger("strata.server")

CLIENT_LEFT = 499  # nginx's status for a request whose connection dropped
_LONGEST_FIELD = 200  # characters of a log line that the caller chose
_LOOK_UPS = ("/health", "/metrics", "/v1/models", "/v1/status")
# The fields of `Stats` that can fall.
_GAUGES = ("running", "queued", "state_bytes", "experts", "resident_experts")
# From a cached prompt on a GPU to a long one on a CPU.
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000)


class Monitor:
    """It has a registry of its own, so that two servers in a process stay apart."""

    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._registry = prometheus.CollectorRegistry()
        self._registry.register(_ModelCollector(get_status))
        self._requests = prometheus.Counter(
            "strata_http_requests", "Requests that have ended.", ["path", "status"], registry=self._registry
        )
        self._duration = self._histogram("strata_request_seconds", "From a request's arrival to its end.")
        self._first_token = self._histogram("strata_first_token_seconds", "Queued and reading the prompt.")

    def _histogram(self, name: str, meaning: str) -> prometheus.Histogram:
        return prometheus.Histogram(name, meaning, buckets=_SECONDS, registry=self._registry)

    def metrics(self) -> Response:
        body = prometheus.generate_latest(self._registry)
        return Response(200, body, Outcome(), prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    def record(self, client: str, request: Request, outcome: Outcome | None, seconds: float) -> None:
        """`outcome` is None if the client left first. A stream that failed counts with its error's status."""
        status = CLIENT_LEFT if outcome is None else outcome.error.status if outcome.error else 200
        is_known = request.path in MODEL_PATHS or request.path in _LOOK_UPS
        self._requests.labels(request.path if is_known else "other", status).inc()
        line = f"{client} {request.method} {quote(request.path)[:_LONGEST_FIELD]} {status} {seconds:.2f} s"
        if outcome and outcome.replies:
            self._duration.observe(seconds)
            for reply in outcome.replies:
                self._first_token.observe(reply.timings.queue_seconds + reply.timings.prompt_seconds)
            prompt = sum(reply.usage.prompt_tokens for reply in outcome.replies)
            cached = sum(reply.usage.cached_tokens for reply in outcome.replies)
            generated = sum(reply.usage.completion_tokens for reply in outcome.replies)
            line += f", prompt {prompt} tokens ({cached} cached), reply {generated}"
        if outcome and outcome.error:  # its message may quote the request
            for word in filter(None, (outcome.error.code, outcome.error.param)):
                line += ", " + quote(word, safe="[]")[:_LONGEST_FIELD]
        is_probe = status == 200 and request.path in ("/health", "/metrics")
        logger.log(logging.DEBUG if is_probe else logging.INFO, "%s", line)


class _ModelCollector(Collector):
    def __init__(self, get_status: Callable[[], Status]) -> None:
        self._get_status = get_status

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        yield GaugeMetricFamily("strata_loaded", "Whether the model is in memory.", status.loaded)
        for name, value in dataclasses.asdict(status.stats).items():
            family = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
            yield family(f"strata_{name}", f"The model's stats.{name}.", value)
