"""The Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("graphwright_requests", "Requests, by RPC and outcome.", ["rpc", "outcome"])
SECONDS = Histogram(
    "graphwright_request_seconds",
    "The time to answer a request.",
    ["rpc"],
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
)
RECEIVED = Counter("graphwright_received_bytes", "The bytes of models that were sent.")
QUEUED = Gauge("graphwright_queued_requests", "Requests that wait for a worker.")
RUNNING = Gauge("graphwright_running_requests", "Requests that a worker is answering.")
CACHE = Counter("graphwright_cache_lookups", "Lookups: hit, shared or miss.", ["result"])
REPLACED = Counter("graphwright_workers_replaced", "Workers replaced, by cause.", ["cause"])
