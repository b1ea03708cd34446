"""AgentENV's routes for a sandbox's `customExtensionParams`."""

from typing import Annotated

from fastapi import Body
from pydantic import AfterValidator

from aenv_cli.runtime.extension import Params, check_params
from aenv_cli.server.context import NodeDep, api_router

router = api_router("sandboxes")

CheckedParams = Annotated[Params, AfterValidator(check_params)]


@router.get("/sandboxes/{sandbox_id}/custom-extension-params")
async def read_extension_params(sandbox_id: str, node: NodeDep) -> Params:
    return node.sandboxes.find(sandbox_id).options.extension_params


@router.patch("/sandboxes/{sandbox_id}/custom-extension-params")
async def patch_extension_params(
    sandbox_id: str, patch: Annotated[CheckedParams, Body()], node: NodeDep
) -> Params:
    """The body goes to the extension as it is, and its answer becomes the parameters."""
    return await node.extension_params.patch(sandbox_id, patch)
