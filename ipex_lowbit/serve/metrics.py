"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict = {"namespace": "ipex_lowbit", "registry": self.registry}
        self.model = Info("model", "The model, its back end and the loop that decodes", **own)
        self.requests = Counter("requests", "Answered requests. 499 is a disconnect", ["route", "status"], **own)
        self.request_seconds = Histogram("request_seconds", "Whole requests", ["route"], buckets=_SECONDS, **own)
        self.open_requests = Gauge("open_requests", "Requests that run or wait", **own)
        self.running = Gauge("running_sequences", "Texts in the batch", **own)
        self.waiting = Gauge("waiting_sequences", "Texts that wait for a place in the batch", **own)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts, the cached ones included", **own)
        self.cached_tokens = Counter("cached_tokens", "Tokens of prompts that the prefix cache had", **own)
        self.generated_tokens = Counter("generated_tokens", "New tokens", **own)
        self.first_token_seconds = Histogram("first_token_seconds", "From the queue on", buckets=_SECONDS, **own)
        self.prefix_cache_bytes = Gauge("prefix_cache_bytes", "Memory of the prefix cache", **own)
