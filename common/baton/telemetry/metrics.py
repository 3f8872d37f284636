"""Every Prometheus metric, grouped by the processes that have it."""

from collections.abc import Iterator

import prometheus_client
import structlog
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.registry import Collector

from baton.errors import unusable

log = structlog.get_logger()

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_SHARED, _GATEWAY, _WORKER, _AR, _DIT = (CollectorRegistry() for _ in range(5))
_BY_ROLE = {"gateway": [_GATEWAY], "ar": [_WORKER, _AR], "encoder": [_WORKER], "dit": [_WORKER, _DIT]}


def _seconds(name: str, text: str, registry: CollectorRegistry, *labels: str) -> Histogram:
    return Histogram(f"baton_{name}_seconds", text, labels, registry=registry, buckets=_SECONDS)


def _counter(name: str, text: str, registry: CollectorRegistry, *labels: str) -> Counter:
    return Counter(f"baton_{name}", text, labels, registry=registry)


ProcessCollector(registry=_SHARED)
REQUESTS = _counter("requests", "Requests that ended, by status code.", _SHARED, "code", "model", "key")
REQUEST_TIME = _seconds("request", "The time of a request that succeeded.", _SHARED, "model", "key")
IN_FLIGHT = Gauge("baton_requests_in_flight", "Requests that have begun and not ended.", registry=_SHARED)
QUEUE_WAIT = _seconds("queue_wait", "A request's wait in this worker; at the gateway, all its waiting.", _SHARED)

FIRST_TOKEN = _seconds("first_token", "From a request's arrival to its first token.", _GATEWAY, "model")
RETRIES = _counter("retries", "Requests sent on after they lost a worker of this stage.", _GATEWAY, "model", "stage")
REPLICAS_READY = Gauge("baton_replicas_ready", "Replicas that take requests.", ["model", "stage"], registry=_GATEWAY)

USAGE = {  # by the fields of a usage record
    name: _counter(f"usage_{name}", f"The usage records' {name.replace('_', ' ')}.", _GATEWAY, "model", "key")
    for name in ("images", "pixels", "frames", "passes", "prompt_tokens", "completion_tokens")
}

QUEUE_DEPTH = Gauge("baton_queue_depth", "Requests in this worker that are not in its batch.", registry=_WORKER)
BATCH_SIZE = Histogram("baton_batch_size", "Requests in a step.", registry=_WORKER, buckets=[2**n for n in range(9)])
STEP_TIME = _seconds("step", "The time of one step of the engine.", _WORKER)
HANDOFF_BYTES = _counter("handoff_bytes", "Key/value state sent by an AR worker, or received by a DiT worker.", _WORKER)
PROMPT_TOKENS = _counter("prompt_tokens", "Prompt tokens that this worker read.", _WORKER)
CACHED_TOKENS = _counter("cached_tokens", "Those whose state was reused.", _WORKER)

GENERATED_TOKENS = _counter("generated_tokens", "Tokens sent.", _AR)
DRAFTED_TOKENS = _counter("drafted_tokens", "Tokens that speculation guessed and checked.", _AR)
ACCEPTED_TOKENS = _counter("accepted_tokens", "Those that were right.", _AR)
HANDOFF_TIME = _seconds("handoff", "From the last token to the first denoise step.", _DIT)
DENOISE_STEPS = _counter("denoise_steps", "Steps of the images that were drawn.", _DIT)
SKIPPED_STEPS = _counter("skipped_steps", "Those that a step cache saved, with parts as fractions.", _DIT)


class _Role(Collector):
    """A process's metrics, each with the label `role`. A label that is empty, as `key` is in a worker, is left out."""

    def __init__(self, role: str) -> None:
        self._role = role

    def collect(self) -> Iterator[Metric]:
        for registry in (_SHARED, *_BY_ROLE[self._role]):
            for metric in registry.collect():
                metric.samples = [sample._replace(labels=self._labels(sample.labels)) for sample in metric.samples]
                yield metric

    def _labels(self, own: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in own.items() if value} | {"role": self._role}


def serve(role: str, host: str, port: int) -> None:
    prometheus_client.disable_created_metrics()
    registry = CollectorRegistry()
    registry.register(_Role(role))
    try:
        server, _ = prometheus_client.start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise unusable(f"metrics_port: cannot listen on {host}:{port}: {error.strerror}") from error
    log.info("serving metrics", port=server.server_port)
