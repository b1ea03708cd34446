"""What every route is given: the node, who is calling, and routers that bound a request's body."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import HTTPConnection
from starlette.routing import Match
from starlette.types import Message, Scope

from aenv_cli.credentials import Credentials
from aenv_cli.errors import LimitExceeded, NodeStopping
from aenv_cli.registry.access import Access, LentAccess, RegistryLogin
from aenv_cli.runtime.agent import Process
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import is_granted
from aenv_cli.runtime.records import Sandbox
from aenv_cli.server.access.transfers import limits_of_caller
from aenv_cli.server.dispatch import Dispatch, Endpoint
from aenv_cli.server.idempotency import Idempotent
from aenv_cli.server.prometheus import node_registry

if TYPE_CHECKING:
    from aenv_cli.cluster import Cluster

BODY_LIMIT = 1 << 20
# A guest takes 2 MiB of arguments and variables, and JSON spells a byte in up to six.
COMMAND_BODY_LIMIT = 16 << 20
LOCAL = "aenv.local"
# Another node of the cluster has checked the caller's key.
VOUCHED = "aenv.vouched"
# The digest of the project's key with which the request came to another node.
PROJECT_KEY = "aenv.project_key"


@dataclass
class Service:
    """The node, and what the server keeps beside it."""

    node: Node
    # Empty when there is no TCP listener.
    api_key: str = ""
    cluster: "Cluster | None" = None
    creations: Idempotent[Sandbox] = field(default_factory=Idempotent)
    # The commands that callers are attached to, by the ID that their input and signals come under.
    commands: dict[str, Process] = field(default_factory=dict)
    # Work that outlives its request. It is cancelled once the server has stopped, before the node closes.
    tasks: set["asyncio.Task[None]"] = field(default_factory=set)
    # True from a request to stop, while what runs is being paused.
    draining: bool = False
    # The Python whose aenv this process becomes once it has stopped, if it was asked to restart.
    successor: str = ""
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.registry = node_registry(self.node)


def is_local(scope: Scope) -> bool:
    """Whether the caller is the home's owner, who alone can open the unix socket and name host paths."""
    return bool(scope.get(LOCAL))


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _node(connection: HTTPConnection) -> Node:
    return service_of(connection).node


NodeDep = Annotated[Node, Depends(_node)]


def access_for(request: Request, lent: LentAccess | None = None) -> Access:
    """Return what a transfer may use. Only the connection, never the body, opens the host's own paths."""
    lent = lent or LentAccess()
    node = service_of(request).node
    logins = Credentials.load(node.home).logins if is_granted("logins") else {}
    saved = {host: RegistryLogin.model_validate(login) for host, login in logins.items()}
    return Access(env=lent.env).model_copy(
        update={
            "local_paths": is_local(request.scope),
            "mirror": lent.mirror or node.settings.registry_mirror,
            "logins": saved | lent.logins,
            **limits_of_caller(node.settings),
        }
    )


def limited(request: Request, limit: int = BODY_LIMIT) -> Request:
    """Return the request with a body that refuses to grow past `limit`."""
    too_large = LimitExceeded(f"the request's body is over the limit of {limit >> 10} KiB")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise too_large
        return message

    return Request(request.scope, receive)


def takes_a_command(endpoint: Endpoint) -> Endpoint:
    """Let a route's body hold the largest command that a guest runs."""
    vars(endpoint)["body_limit"] = COMMAND_BODY_LIMIT
    return endpoint


class _Route(APIRoute):
    def __init__(self, *args: Any, **options: Any) -> None:
        # E2B's clients fail on a null where they expect no key.
        super().__init__(*args, **{**options, "response_model_exclude_unset": True})
        self._fixed_part = self.path.partition("{")[0]

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        """The router asks each route in turn, so most must say no at once."""
        return super().matches(scope) if scope["path"].startswith(self._fixed_part) else (Match.NONE, {})

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        limit = vars(self.endpoint).get("body_limit", BODY_LIMIT)

        async def handle_limited(request: Request) -> Response:
            return await handle(limited(request, limit))

        # A route without a body model streams the body itself, or ignores it.
        return handle_limited if self.body_field else handle


class _RouteUntilDraining(_Route):
    """A dependency could do the same, at several times the cost."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_unless_draining(request: Request) -> Response:
            await refuse_while_draining(request)
            return await handle(request)

        return handle_unless_draining


async def refuse_while_draining(request: Request) -> None:
    if service_of(request).draining:
        raise NodeStopping("the node is stopping", hint="try again in a moment")


class Router(APIRouter):
    def __init__(self, tag: str, prefix: str, dispatch: Dispatch, while_draining: bool) -> None:
        super().__init__(
            prefix=prefix, tags=[tag], route_class=_Route if while_draining else _RouteUntilDraining
        )
        self.dispatch = dispatch


def api_router(
    tag: str, prefix: str = "", *, dispatch: Dispatch | None = None, while_draining: bool = True
) -> Router:
    """`dispatch` is the rule of the routes that declare none of their own."""
    return Router(tag, prefix, dispatch or Dispatch(), while_draining)
