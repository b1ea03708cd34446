"""Finding containers. A container is a sandbox with a main process; Docker's clients see no other."""

from collections.abc import Iterable
from typing import Annotated

from fastapi import Depends, Request, Response

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import Sandbox, long_id
from aenv_cli.server.context import NodeDep
from aenv_cli.server.docker.containers.stored import Stored, labels_of
from aenv_cli.server.rows import every_sandbox


def no_such_container(reference: str) -> NotFound:
    return NotFound(f"No such container: {reference}")


def find_container(node: Node, reference: str) -> Sandbox:
    """By its ID, a unique prefix of that, or its name, which may begin with a slash."""
    sandbox = node.sandboxes.look_up(reference.removeprefix("/"))
    if sandbox is None or sandbox.main is None:
        raise no_such_container(reference)
    return sandbox


async def _container(container: str, node: NodeDep) -> Sandbox:
    return find_container(node, container)


# From the path's `container`.
ContainerDep = Annotated[Sandbox, Depends(_container)]


async def every_container(request: Request) -> list[Sandbox]:
    """Those of the whole cluster, newest first.

    Compose takes a container for its own by its labels, so the operator gets none of a project's.
    """

    def keep(one: Sandbox) -> bool:
        return one.main is not None and one.project == current_project()

    found: list[Sandbox] = []
    token: str | None = ""
    while token is not None:
        page = Response()
        found += await every_sandbox(request, page, keep, token=token)
        token = page.headers.get("x-next-token")
    return sorted(found, key=lambda one: one.created_at, reverse=True)


def find_among(containers: Iterable[Sandbox], reference: str) -> Sandbox:
    reference = reference.removeprefix("/")
    begun = []
    for container in containers:
        if container.options.name == reference:
            return container
        if long_id(container.id).startswith(reference):
            begun.append(container)
    if len(begun) != 1:
        raise no_such_container(reference)
    return begun[0]


def container_name(container: Sandbox) -> str:
    """One that was given no name goes by its short ID, which every route takes."""
    return container.options.name or container.id[:12]


def event_attributes(container: Sandbox) -> dict[str, str]:
    return labels_of(container) | {
        "name": container_name(container),
        "image": Stored.of(container).config["Image"],
    }


def is_up(container: Sandbox) -> bool:
    """Whether it is running in Docker's sense, which a paused one is too."""
    return container.status in ("running", "paused")


def not_running(container: Sandbox) -> Conflict:
    return Conflict(f"container {long_id(container.id)} is not running")


def require_running(container: Sandbox) -> None:
    if container.status == "paused":
        raise Conflict(f"Container {container_name(container)} is paused, unpause the container before exec")
    if container.status != "running":
        raise not_running(container)
