"""Sandboxes' metrics and logs, and the node's metrics."""

import asyncio
import math
from datetime import UTC, datetime
from typing import Annotated, Literal, get_args

from fastapi import Query, Request
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.sandbox.metrics import Sample
from aenv_cli.server.context import NodeDep, api_router, service_of
from aenv_cli.server.control.paging import PAGE_LIMIT
from aenv_cli.server.dispatch import (
    SURVEY,
)
from aenv_cli.server.prometheus import block_registry
from aenv_cli.server.views import Wire

router = api_router("telemetry")

LOG_LIMIT = 1000
Level = Literal["debug", "info", "warn", "error"]
Moment = Annotated[int | None, Query(ge=0, lt=1 << 63)]


class Metric(Wire):
    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int


class LatestMetrics(Wire):
    sandboxes: dict[str, Metric]


class LogEntry(Wire):
    timestamp: datetime
    message: str
    level: Level
    fields: dict[str, str]


class LogLine(Wire):
    timestamp: datetime
    line: str


class Logs(Wire):
    logs: list[LogEntry]


class LogsV1(Wire):
    logs: list[LogLine]
    log_entries: list[LogEntry]


def _metric_of(sample: Sample) -> Metric:
    seconds = int(sample.time)
    return Metric.model_validate(
        {"timestamp": datetime.fromtimestamp(seconds, UTC), "timestamp_unix": seconds, **sample.for_envd()}
    )


@router.get("/metrics", response_class=PlainTextResponse)
async def node_metrics(request: Request) -> PlainTextResponse:
    """In Prometheus's text format."""
    service = service_of(request)
    text = generate_latest(service.registry) + generate_latest(await block_registry(service.node))
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.get("/sandboxes/metrics")
@SURVEY
async def latest_metrics(request: Request, sandbox_ids: str) -> LatestMetrics:
    """The newest sample of each running sandbox among the IDs, which commas separate."""
    service, wanted = service_of(request), set(sandbox_ids.split(","))
    if len(wanted) > PAGE_LIMIT:
        raise InvalidInput(f"sandbox_ids: at most {PAGE_LIMIT} at a time")
    running = sorted(
        one.id for one in map(service.node.sandboxes.get, wanted) if one and one.state == "running"
    )
    histories = await asyncio.gather(*map(service.node.metrics.history, running))
    return LatestMetrics(
        sandboxes={
            one: _metric_of(history[-1]) for one, history in zip(running, histories, strict=True) if history
        }
    )


@router.get("/sandboxes/{sandbox_id}/metrics")
async def metrics(
    sandbox_id: str, node: NodeDep, request: Request, start: Moment = None, end: Moment = None
) -> list[Metric]:
    """Samples between two Unix times, in seconds. A paused sandbox is not woken."""
    history = await node.metrics.history(node.sandboxes.find(sandbox_id).id)
    first, last = start or 0, math.inf if end is None else end
    return [_metric_of(sample) for sample in history if first <= int(sample.time) <= last]


def _entries(node: Node, sandbox_id: str) -> list[LogEntry]:
    sandbox_id = node.sandboxes.find(sandbox_id).id
    return [
        LogEntry(
            timestamp=event.time,
            message=event.message,
            level="error" if event.message.startswith("crashed") else "info",
            fields={"sandboxID": sandbox_id},
        )
        for event in node.sandboxes.events(sandbox_id)
    ]


def _milliseconds(entry: LogEntry) -> int:
    return round(entry.timestamp.timestamp() * 1000)


@router.get("/v2/sandboxes/{sandbox_id}/logs")
async def logs(
    sandbox_id: str,
    node: NodeDep,
    cursor: Moment = None,
    limit: Annotated[int, Query(ge=0, le=LOG_LIMIT)] = LOG_LIMIT,
    direction: Literal["forward", "backward"] = "forward",
    level: Level = "debug",
    search: str = "",
) -> Logs:
    """What happened to the sandbox, from the `cursor` on, a Unix time in milliseconds."""
    levels, way = get_args(Level), 1 if direction == "forward" else -1
    found = [
        entry
        for entry in _entries(node, sandbox_id)[::way]
        if (cursor is None or way * (_milliseconds(entry) - cursor) >= 0)
        and levels.index(entry.level) >= levels.index(level)
        and search in entry.message
    ]
    return Logs(logs=found[:limit])


@router.get("/sandboxes/{sandbox_id}/logs")
async def logs_v1(
    sandbox_id: str, node: NodeDep, start: Moment = None, limit: Annotated[int, Query(ge=0)] = LOG_LIMIT
) -> LogsV1:
    found = [entry for entry in _entries(node, sandbox_id) if _milliseconds(entry) >= (start or 0)][:limit]
    return LogsV1(
        logs=[LogLine(timestamp=one.timestamp, line=one.message) for one in found], log_entries=found
    )
