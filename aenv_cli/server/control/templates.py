"""Templates as E2B lists, tags and deletes them."""

from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.references import catalog_name

router = api_router("templates")


@router.delete("/templates/{reference:path}", status_code=204)
async def delete(reference: str, node: NodeDep) -> None:
    node.snapshots.remove(catalog_name(reference))
