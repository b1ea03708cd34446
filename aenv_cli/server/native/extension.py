"""A sandbox's parameters for the operator's extension."""

from aenv_cli.runtime.extension import Params
from aenv_cli.server.context import NodeDep
from aenv_cli.server.control.extension import CheckedParams
from aenv_cli.server.native.routing import Body, SandboxId, native_router

router = native_router()


class Patch(Body):
    patch: CheckedParams


@router.get("/sandbox/extension-params")
async def show_extension_params(sandbox: SandboxId, node: NodeDep) -> Params:
    return node.sandboxes.find(sandbox).options.extension_params


@router.post("/sandbox/extension-params")
async def change_extension_params(sandbox: SandboxId, body: Patch, node: NodeDep) -> Params:
    return await node.extension_params.patch(sandbox, body.patch)
