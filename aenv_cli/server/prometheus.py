"""The node's own metrics, for Prometheus."""

import shutil
import time
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import COUNTED_STATES

# In the scope of a request that no route of the API took: a name for it, from a fixed set.
ROUTE = "aenv.route"
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class _NodeState(Collector):
    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        node, starts = self._node, self._node.sandboxes.starts
        sandboxes = GaugeMetricFamily("aenv_sandboxes", "Sandboxes, by state.", labels=["state"])
        for state in COUNTED_STATES:
            sandboxes.add_metric([state], node.sandboxes.count(state))
        yield sandboxes
        started = CounterMetricFamily(
            "aenv_starts", "Starts, resumes and forks, by result.", labels=["result"]
        )
        started.add_metric(["ok"], starts.succeeded)
        started.add_metric(["failed"], starts.failed)
        yield started
        yield GaugeMetricFamily("aenv_starts_under_way", "Machines that are starting.", starts.under_way)
        running = list(node.sandboxes.by_start(["running"]))
        yield GaugeMetricFamily(
            "aenv_allocated_cpus", "Running guests' vCPUs.", sum(one.cpus for one in running)
        )
        memory = sum(one.memory_mb for one in running) << 20
        yield GaugeMetricFamily("aenv_allocated_memory_bytes", "Running guests' RAM, used or not.", memory)
        free = shutil.disk_usage(node.home.root).free
        yield GaugeMetricFamily("aenv_disk_free_bytes", "Space left on the home's disk.", free)


async def block_registry(node: Node) -> CollectorRegistry:
    """Made anew for each request, since a collector cannot wait for the storage process."""
    registry = CollectorRegistry()
    if stats := await node.block_traffic():
        counts = CounterMetricFamily("aenv_block_bytes", "Blocks read on demand.", labels=["direction"])
        counts.add_metric(["from_store"], stats.fetched_bytes)
        counts.add_metric(["from_peers"], stats.received_bytes)
        counts.add_metric(["to_peers"], stats.served_bytes)
        resting = GaugeMetricFamily("aenv_peers_resting", "Failed peers.", stats.resting_peers)
        registry.register(_Collected(counts, resting))
    return registry


class _Collected(Collector):
    def __init__(self, *metrics: Metric) -> None:
        self._metrics = metrics

    def collect(self) -> Iterator[Metric]:
        return iter(self._metrics)


def node_registry(node: Node) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_NodeState(node))
    ProcessCollector(registry=registry)
    return registry


class CountRequests:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._answers = Counter(
            "aenv_requests", "HTTP requests answered.", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "aenv_request_seconds",
            "Time until the answer begins.",
            ["method", "route"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._open = 0
        gauge = Gauge("aenv_requests_open", "Requests and streams under way.", registry=registry)
        gauge.set_function(lambda: self._open)
        self._series = cache(self._look_up_series)

    def _look_up_series(self, method: str, route: str, status: int) -> tuple[Counter, Histogram]:
        return self._answers.labels(method, route, status), self._seconds.labels(method, route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()

        async def counting(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.start":
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route = scope.get(ROUTE) or getattr(scope.get("route"), "path", "none")
                answers, seconds = self._series(method, route, message["status"])
                answers.inc()
                seconds.observe(time.monotonic() - began)

        self._open += 1
        try:
            await self._app(scope, receive, counting)
        finally:
            self._open -= 1
