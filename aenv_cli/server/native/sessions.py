"""Listing and closing named shells. Their steps come through `exec`."""

from fastapi import Response

from aenv_cli.server.context import NodeDep
from aenv_cli.server.envd.call import valid_text
from aenv_cli.server.errors import json_response
from aenv_cli.server.native.commands import attended
from aenv_cli.server.native.routing import SandboxId, native_router

router = native_router()


@router.get("/sandbox/sessions", response_model=list[dict[str, object]])
async def list_sessions(sandbox: SandboxId, node: NodeDep) -> Response:
    async with attended(node, sandbox) as guest:
        shells = await guest.agent.shells.list()
    return json_response(
        [
            {"name": valid_text(one.name), "user": valid_text(one.user), "pid": one.pid, "steps": one.steps}
            for one in shells
        ]
    )


@router.delete("/sandbox/sessions", status_code=204)
async def close_session(sandbox: SandboxId, name: str, node: NodeDep) -> None:
    """End a shell and its steps."""
    async with attended(node, sandbox) as guest:
        await guest.agent.shells.close(name)
