"""The nodes of a cluster. Its gateway sends a request to the node that the query's `node` names."""

from fastapi import Request, Response

from aenv_cli.registry.progress import Progress, Step
from aenv_cli.server.context import service_of
from aenv_cli.server.control.nodes import cluster_of, describe
from aenv_cli.server.dispatch import (
    SURVEY,
    About,
    Dispatch,
)
from aenv_cli.server.errors import error_body
from aenv_cli.server.native.routing import Body, native_router
from aenv_cli.server.native.streams import with_progress
from aenv_cli.server.views import Text

router = native_router()


class Drain(Body):
    until_restart: bool = False


@router.get("/nodes")
@SURVEY
async def list_nodes(request: Request) -> list[dict[str, object]]:
    return [describe(service_of(request))]


@router.post("/nodes/drain")
@Dispatch(About.NODE, by=("node",))
async def drain(body: Drain, request: Request, node: Text = "") -> Response:
    """Cordon a node, stream the progress of its sandboxes' moves, and then their count and the `failures`."""
    cluster = cluster_of(request)

    async def work(progress: Progress) -> object:
        await cluster.cordon(True, lasting=not body.until_restart)
        moved, failures = await cluster.drain(
            lambda done, total: progress(Step("Sandboxes", f"{done} of {total} moved"))
        )
        return {"nodeID": cluster.node.id, "moved": moved, "failures": [*map(error_body, failures)]}

    return with_progress(work)


@router.post("/nodes/uncordon", status_code=204)
@Dispatch(About.NODE, by=("node",))
async def uncordon(request: Request, node: Text = "") -> None:
    await cluster_of(request).cordon(False)


@router.delete("/nodes", status_code=204)
async def remove(node: Text, request: Request) -> None:
    """Forget a node that is gone for good, and the sandboxes that were lost with it."""
    await cluster_of(request).remove_node(node)
