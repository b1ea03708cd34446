"""What can be done to one sandbox."""

from fastapi import Response
from pydantic import Field, JsonValue

from aenv_cli.errors import AenvError, Conflict
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox, now
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.service import FORK_LIMIT
from aenv_cli.runtime.templates import Shape
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.creation import Retention, Seconds, lifetime
from aenv_cli.server.control.network import NetworkUpdate
from aenv_cli.server.dispatch import (
    Dispatch,
    Does,
)
from aenv_cli.server.errors import error_body
from aenv_cli.server.views import Connection, Detail, Wire, connection_of, detail_of

router = api_router("sandboxes")


class Connect(Wire):
    timeout: Seconds | None = None
    memory: bool | None = None
    cpu_count: int | None = None
    memory_mb: int | None = None


class Resume(Connect):
    auto_pause: bool | None = None


class Pause(Wire):
    memory: bool | None = None
    require_healthy_guest: bool | None = None


class Timeout(Wire):
    timeout: Seconds


class Refresh(Wire):
    duration: Seconds = 15


class PausedRetention(Wire):
    paused_retention_seconds: Retention | None


class Fork(Wire):
    timeout: Seconds = 15
    count: int = Field(default=1, ge=1, le=FORK_LIMIT)


class Forked(Wire):
    sandbox: Connection | None = None
    error: dict[str, object] | None = None


@router.get("/sandboxes/{sandbox_id}")
@Dispatch(does=Does.SHOW_SANDBOX)
async def get(sandbox_id: str, node: NodeDep) -> Detail:
    sandbox = node.sandboxes.find(sandbox_id)
    return detail_of(sandbox, node.snapshots.get(sandbox.snapshot_id), node.settings.domain)


@router.delete("/sandboxes/{sandbox_id}", status_code=204)
@Dispatch(does=Does.REMOVE_SANDBOX)
async def kill(sandbox_id: str, node: NodeDep) -> None:
    await node.sandboxes.remove(sandbox_id)


async def _connection(node: Node, sandbox: Sandbox) -> Connection:
    """The SDKs send no key to envd, so a sandbox that the command line started now gets a token."""
    return connection_of(await node.sandboxes.with_access_token(sandbox), node.settings.domain)


async def _resume(node: Node, sandbox: Sandbox, body: Connect) -> tuple[Sandbox, bool]:
    shape = Shape(body.cpu_count or 0, body.memory_mb or 0)
    return await node.sandboxes.resume(
        sandbox.id,
        timeout=body.timeout or 300,
        cold=body.memory is False,
        cpus=shape.cpus,
        memory_mb=shape.memory_mb,
    )


@router.post("/sandboxes/{sandbox_id}/connect", responses={201: {"model": Connection}})
@router.post("/v2/sandboxes/{sandbox_id}/connect", responses={201: {"model": Connection}})
@Dispatch(does=Does.RESUME_SANDBOX)
async def connect(
    sandbox_id: str, node: NodeDep, response: Response, body: Connect | None = None
) -> Connection:
    """Resume a paused sandbox (201), or extend the life of a running one (200)."""
    body = body or Connect()
    sandbox = node.sandboxes.find(sandbox_id)
    if sandbox.state == "crashed" and body.memory is not False:
        raise not_running(sandbox)  # Going back to an older state is never done unasked.
    sandbox, resumed = await _resume(node, sandbox, body)
    if resumed:
        response.status_code = 201
    elif body.timeout != 0:
        sandbox = await node.sandboxes.set_deadline(
            sandbox.id, deadline_in(body.timeout or 300), only_later=True
        )
    return await _connection(node, sandbox)


@router.post("/sandboxes/{sandbox_id}/resume", status_code=201)
@Dispatch(does=Does.RESUME_SANDBOX)
async def resume(sandbox_id: str, node: NodeDep, body: Resume | None = None) -> Connection:
    """Resume a paused sandbox, or take a crashed one back to its last snapshot."""
    body = body or Resume()
    sandbox, resumed = await _resume(node, node.sandboxes.find(sandbox_id), body)
    if not resumed:
        raise Conflict(f"sandbox {sandbox.id} is already running")
    if body.auto_pause is not None:
        await node.sandboxes.set_options(sandbox.id, on_timeout="pause" if body.auto_pause else "kill")
    return await _connection(node, sandbox)


@router.post("/sandboxes/{sandbox_id}/pause", status_code=204)
async def pause(sandbox_id: str, node: NodeDep, body: Pause | None = None) -> None:
    body = body or Pause()
    memory, healthy = body.memory is not False, bool(body.require_healthy_guest)
    if not await node.sandboxes.pause(sandbox_id, memory=memory, sync_guest=healthy):
        raise Conflict(f"sandbox {sandbox_id} is already paused")


@router.post("/sandboxes/{sandbox_id}/timeout", status_code=204)
async def set_timeout(sandbox_id: str, body: Timeout, node: NodeDep) -> None:
    await node.sandboxes.set_deadline(sandbox_id, deadline_in(body.timeout) or now())


@router.post("/sandboxes/{sandbox_id}/refreshes", status_code=204)
async def refresh(sandbox_id: str, node: NodeDep, body: Refresh | None = None) -> None:
    end = deadline_in((body or Refresh()).duration) or now()
    await node.sandboxes.set_deadline(sandbox_id, end, only_later=True)


@router.put("/sandboxes/{sandbox_id}/paused-retention", status_code=204)
async def set_paused_retention(sandbox_id: str, body: PausedRetention, node: NodeDep) -> None:
    await node.sandboxes.set_options(sandbox_id, paused_retention=body.paused_retention_seconds)


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def set_network(sandbox_id: str, body: NetworkUpdate, node: NodeDep) -> None:
    rules = await body.parse(node, node.sandboxes.find(sandbox_id).project, body.allow_internet_access)
    sandbox = await node.sandboxes.set_egress(sandbox_id, rules)
    before = sandbox.options.extra.get("network")
    kept = (
        {key: value for key, value in before.items() if key not in ("allowOut", "denyOut", "dnsServers")}
        if isinstance(before, dict)
        else {}
    )
    lists = body.shown()
    shown: dict[str, JsonValue] = {"network": kept | lists, "allowInternetAccess": body.allow_internet_access}
    await node.sandboxes.set_options(sandbox.id, extra=sandbox.options.extra | shown)


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork(sandbox_id: str, node: NodeDep, body: Fork | None = None) -> list[Forked]:
    body = body or Fork()
    parent = node.sandboxes.find(sandbox_id)
    if not parent.is_live:
        raise not_running(parent)
    return [
        Forked(error=error_body(child))
        if isinstance(child, AenvError)
        else Forked(sandbox=await _connection(node, child))
        for child in await node.sandboxes.fork(parent.id, body.count, timeout=lifetime(body.timeout))
    ]
