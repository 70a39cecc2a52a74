"""Prometheus metrics, for one caller or for the whole server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from levsgl.calibration.calibrator import Calibrator
from levsgl.protocol.request import Request
from levsgl.protocol.response import Result
from levsgl_server.question_metrics import QuestionMetrics

_LATENCY_BUCKETS_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class ServerMetrics:
    def __init__(self, parent: "ServerMetrics | None" = None) -> None:
        """Whatever is recorded here is recorded in `parent` too."""
        self._targets = [self, parent] if parent else [self]
        registry = self._registry = CollectorRegistry()

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"levsgl_{name}", description, labels, registry=registry)

        self._request_counter = create_counter("requests", "POST requests", "status")
        self._decision_counter = create_counter("decisions", "Questions answered")
        self._token_counter = create_counter("tokens", "Tokens sent and run", "kind")
        self._fallback_counter = create_counter("fallbacks", "Abstentions sent on", "outcome")
        self._failure_counter = create_counter("failures", "Failures outside a request", "kind")
        self._latency_histogram = Histogram(
            "levsgl_request_seconds", "Latency", buckets=_LATENCY_BUCKETS_SECONDS, registry=registry
        )
        self._in_flight_gauge = Gauge(
            "levsgl_requests_in_flight", "Requests in progress", registry=registry
        )
        self._questions = QuestionMetrics(registry)

    @contextmanager
    def track_request(self) -> Iterator[None]:
        with ExitStack() as stack:
            for metrics in self._targets:
                stack.enter_context(metrics._in_flight_gauge.track_inprogress())
            yield

    def record_response(self, status: int, latency_seconds: float) -> None:
        for metrics in self._targets:
            metrics._request_counter.labels(status).inc()
            metrics._latency_histogram.observe(latency_seconds)

    def record_result(self, request: Request, result: Result, calibrator: Calibrator) -> None:
        """Record this server's own answers, before any fallback."""
        for metrics in self._targets:
            metrics._decision_counter.inc(len(result.answers))
            metrics._token_counter.labels("input").inc(result.usage.input_tokens or 0)
            metrics._token_counter.labels("computed").inc(result.usage.x_computed_tokens or 0)
            metrics._questions.record_answers(request, result, calibrator)

    def record_fallbacks(self, result: Result) -> None:
        answers = result.answers.values()
        for metrics in self._targets:
            counter = metrics._fallback_counter
            counter.labels("answered").inc(sum(bool(answer.x_fallback) for answer in answers))
            counter.labels("abstained").inc(sum(bool(answer.x_abstain) for answer in answers))

    def count_failure(self, kind: str) -> None:
        self._failure_counter.labels(kind).inc()

    def render_metrics(self) -> bytes:
        self._questions.update_drift()
        return generate_latest(self._registry)
