"""Listing, inspecting and pruning containers."""

import re
from collections.abc import Callable
from contextlib import suppress

from fastapi import Request, Response

from aenv_cli.errors import InvalidInput, NotFound, Unsupported
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox, long_id
from aenv_cli.server.context import NodeDep, service_of
from aenv_cli.server.docker.containers.lookup import (
    ContainerDep,
    container_name,
    every_container,
    find_among,
    is_up,
)
from aenv_cli.server.docker.containers.networking import is_on
from aenv_cli.server.docker.containers.ports import parse_port, port_list
from aenv_cli.server.docker.containers.stored import Stored, labels_of, main_of
from aenv_cli.server.docker.containers.views import details, health_of, state_of, summary
from aenv_cli.server.docker.parameters import Filters, FiltersDep, Flag, parse_time
from aenv_cli.server.docker.routing import USES_IMAGES, docker_router
from aenv_cli.server.errors import json_response

router = docker_router()

Test = Callable[[Sandbox], bool]

_STATES = ("created", "restarting", "running", "removing", "paused", "exited", "dead")
_HEALTHS = ("starting", "healthy", "unhealthy", "none")
_FILTERS = (
    *("ancestor", "before", "exited", "expose", "health", "id", "is-task", "label", "name", "network"),
    *("publish", "since", "status", "volume"),
)


def matching(pattern: str) -> Callable[[str], bool]:
    """As in Docker, a filter by name is a regular expression, which may match any part."""
    try:
        expression = re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return pattern.__eq__
    return lambda text: bool(expression.search(text))


def _test(node: Node, containers: list[Sandbox], name: str, value: str) -> Test:
    """Return what one value of a filter asks of a container."""
    match name:
        case "id":
            return lambda one: long_id(one.id).startswith(value)
        case "name":
            matches = matching(value)
            return lambda one: matches(container_name(one)) or matches(f"/{container_name(one)}")
        case "status" if value in _STATES:
            return lambda one: state_of(one) == value
        case "health" if value in _HEALTHS:
            return lambda one: health_of(one) == value
        case "exited" if re.fullmatch("-?[0-9]{1,9}", value):
            return lambda one: state_of(one) == "exited" and main_of(one).exit_code == int(value)
        case "before" | "since":
            edge = find_among(containers, value).created_at
            return lambda one: one.created_at < edge if name == "before" else one.created_at > edge
        case "ancestor":
            image = node.images.look_up(value)
            return lambda one: image is not None and one.template_id == image.snapshot.id
        case "network":
            return lambda one: is_on(one, value)
        case "publish" | "expose":
            return _port_test("PublicPort" if name == "publish" else "PrivatePort", value)
        case "is-task" if value in ("true", "false"):
            return lambda _: value == "false"
        case "volume":
            return lambda one: any(
                value in (mount.volume, mount.host_path, mount.path) for mount in one.options.mounts
            )
    raise InvalidInput(f"invalid filter '{name}={value}'")


def _port_test(side: str, value: str) -> Test:
    first, _, last = value.rpartition("-")
    high, protocol = parse_port(last)
    wanted = range(parse_port(first)[0] if first else high, high + 1)

    def test(container: Sandbox) -> bool:
        ports = port_list(container, Stored.of(container).config.get("ExposedPorts", ()))
        return any(port.get(side, 0) in wanted and port["Type"] == protocol for port in ports)

    return test


def _filtered(node: Node, containers: list[Sandbox], filters: Filters) -> list[Sandbox]:
    filters.allow(*_FILTERS)
    kept = [one for one in containers if filters.passes_labels(labels_of(one))]
    for name in _FILTERS:
        if name != "label" and (tests := [_test(node, containers, name, value) for value in filters[name]]):
            kept = [one for one in kept if any(test(one) for test in tests)]
    return kept


@router.get("/containers/json")
@USES_IMAGES
async def list_containers(
    request: Request, node: NodeDep, filters: FiltersDep, all: Flag = False, limit: int = 0
) -> Response:
    containers = await every_container(request)
    chosen = _filtered(node, containers, filters)
    # Clients of the first versions send these two beside the filters.
    for name in ("before", "since"):
        if reference := request.query_params.get(name):
            chosen = list(filter(_test(node, containers, name, reference), chosen))
    if not (all or limit > 0 or filters["status"]):
        chosen = [one for one in chosen if is_up(one) or main_of(one).awaits_restart]
    return json_response([summary(one) for one in (chosen[:limit] if limit > 0 else chosen)])


@router.get("/containers/{container}/json")
async def inspect(container: ContainerDep) -> Response:
    return json_response(details(container))


@router.post("/containers/prune")
async def prune(request: Request, node: NodeDep, filters: FiltersDep) -> Response:
    filters.allow("label", "label!", "until")
    if service_of(request).cluster:
        raise Unsupported(
            "a cluster cannot prune containers",
            hint="run `docker rm $(docker ps -aq --filter status=exited)`",
        )
    edges = [edge for text in filters["until"] if (edge := parse_time(text))]
    removed, reclaimed = [], 0
    for listed in await every_container(request):
        is_chosen = filters.passes_labels(labels_of(listed)) and all(
            listed.created_at < edge for edge in edges
        )
        if is_up(listed) or main_of(listed).awaits_restart or not is_chosen:
            continue
        # It may have been started or removed while we removed others.
        with suppress(NotFound):
            await node.containers.settle(listed.id)
            disk = node.snapshots.get(node.sandboxes.find(listed.id).newest_disk_id)
            if await node.containers.remove_if_stopped(listed.id):
                removed.append(long_id(listed.id))
                reclaimed += disk.size if disk.kind == "internal" else 0
    return json_response({"ContainersDeleted": removed or None, "SpaceReclaimed": reclaimed})
