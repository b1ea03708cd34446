"""The node itself."""

import os

from fastapi import Request

from aenv_cli import __version__
from aenv_cli.errors import Conflict, Forbidden
from aenv_cli.runtime.records import COUNTED_STATES
from aenv_cli.server.context import is_local, service_of
from aenv_cli.server.errors import error_body
from aenv_cli.server.native.routing import Body, native_router

router = native_router(while_draining=True)


class Stop(Body):
    # Leave the running sandboxes to the node that takes this one's place.
    hand_over: bool = False
    # For `aenv serve`: the Python whose aenv takes its place, in the same process.
    successor: str = ""


@router.get("/node")
async def status(request: Request) -> dict[str, object]:
    service = service_of(request)
    count = service.node.sandboxes.count
    here = {"pid": os.getpid(), "home": str(service.node.home.root)} if is_local(request.scope) else {}
    return {
        "version": __version__,
        **here,
        "serving": bool(service.api_key),
        "sandboxes": {state: count(state) for state in COUNTED_STATES},
    }


@router.post("/node/stop")
async def stop(body: Stop, request: Request) -> dict[str, object]:
    """Pause what runs and stop. Each of the `failures` is a sandbox that still runs, or has crashed."""
    service = service_of(request)
    if not is_local(request.scope):
        raise Forbidden(
            "a node cannot be stopped over the network", hint="run `aenv daemon stop` on its host"
        )
    if body.hand_over and service.api_key and not body.successor:
        raise Conflict(
            f"`aenv serve` already runs on {service.node.home.root}, as process {os.getpid()}",
            hint="stop it with `aenv daemon stop`, or set another AENV_HOME",
        )
    if body.successor and service.cluster and service.node.sandboxes.count("running"):
        # If its start took longer than its lease, they would go back to their last snapshots elsewhere.
        raise Conflict(
            "a cluster's node cannot restart while it runs sandboxes",
            hint="`aenv node drain --until-restart` moves them away",
        )
    service.draining, service.successor = True, body.successor
    if body.hand_over and not service.cluster:
        service.node.hand_over()
    try:
        failures = [] if body.hand_over else await service.node.shutdown.pause_all()
    finally:
        service.stopping.set()
    return {"failures": [error_body(error) for error in failures]}
