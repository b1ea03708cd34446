"""What these routes share. Names may hold slashes, so they come in the query and never in the path."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from pydantic import ConfigDict

from aenv_cli.errors import NodeStopping
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox
from aenv_cli.server.context import api_router, service_of
from aenv_cli.server.views import Detail, Text, Wire, detail_of

Reference = Annotated[Text, Query(description="A name, an ID or a unique prefix of the ID.")]


class Body(Wire):
    """A newer client's option is refused, never ignored."""

    model_config = ConfigDict(extra="forbid")


async def _refuse_while_draining(request: Request) -> None:
    if service_of(request).draining:
        raise NodeStopping("the node is stopping", hint="try again in a moment")


def native_router(*, while_draining: bool = False) -> APIRouter:
    router = api_router("aenv", "/aenv/v1")
    if not while_draining:
        router.dependencies.append(Depends(_refuse_while_draining))
    return router


def describe(node: Node, sandbox: Sandbox) -> Detail:
    last = node.snapshots.get(sandbox.snapshot_id)
    return detail_of(sandbox, last, node.settings.domain, show_crashed=True)
