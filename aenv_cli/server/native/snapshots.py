"""Templates and snapshots: pulling, pushing, listing and removing them."""

import asyncio
from dataclasses import asdict
from typing import Literal

from fastapi import Request, Response
from pydantic import Field
from pydantic.alias_generators import to_camel

from aenv_cli.registry.access import LentAccess, RegistryLogin
from aenv_cli.registry.progress import Progress
from aenv_cli.registry.reference import parse_host
from aenv_cli.registry.session import check_login
from aenv_cli.runtime.records import SnapshotKind
from aenv_cli.runtime.templates import Readiness, Recipe
from aenv_cli.server.context import NodeDep, access_for
from aenv_cli.server.dispatch import (
    USES_SNAPSHOTS,
)
from aenv_cli.server.native.routing import Body, Reference, find_snapshot, native_router
from aenv_cli.server.native.sandboxes import Sized
from aenv_cli.server.native.streams import with_progress
from aenv_cli.server.views import SnapshotInfo, Text, info_of

router = native_router(dispatch=USES_SNAPSHOTS)


class Pull(Sized):
    source: Text
    name: Text = ""
    start_cmd: Text = ""
    ready_cmd: Text = ""
    probe: int = Field(default=0, ge=0, le=0xFFFF)
    # For the template to get ready, in seconds.
    timeout: int = Field(default=600, ge=1, lt=1 << 31)
    eager: bool = False

    @property
    def recipe(self) -> Recipe:
        readiness = Readiness(self.probe, self.timeout)
        return Recipe(self.source, self.shape, self.start_cmd, self.ready_cmd, readiness, self.eager)


class Push(Body):
    destination: Text
    prefetch: bool = True
    prefetch_cmd: Text = ""
    access: LentAccess = LentAccess()


class Login(Body):
    registry: Text
    # Without one, the registry's name is only brought to the spelling that logins are saved under.
    login: RegistryLogin | None = None
    access: LentAccess = LentAccess()


@router.post("/snapshots/pull")
async def pull(body: Pull, node: NodeDep, request: Request) -> Response:
    """Stream the progress, and then the template."""
    name, access = body.name or node.templates.default_name(body.recipe), access_for(request, body.access)

    async def work(progress: Progress) -> SnapshotInfo:
        return info_of(await node.templates.pull(body.recipe, name, access, progress))

    return with_progress(work)


@router.post("/snapshot/push")
async def push(snapshot: Reference, body: Push, node: NodeDep, request: Request) -> Response:
    """Stream the progress, and then what was uploaded."""
    found, access = await find_snapshot(node, snapshot), access_for(request, body.access)

    async def work(progress: Progress) -> object:
        result = await node.pushes.push(
            found,
            body.destination,
            access,
            progress,
            prefetch="record" if body.prefetch else "drop",
            prefetch_cmd=body.prefetch_cmd,
        )
        return {to_camel(key): value for key, value in asdict(result).items()}

    return with_progress(work)


@router.get("/snapshots")
async def list_snapshots(
    node: NodeDep, kind: Literal["template", "snapshot"] | None = None
) -> list[SnapshotInfo]:
    kinds: list[SnapshotKind] = [kind] if kind else ["template", "snapshot"]
    return [info_of(snapshot) for snapshot in node.snapshots.newest_first(kinds)]


@router.get("/snapshot")
async def get(snapshot: Reference, node: NodeDep) -> SnapshotInfo:
    return info_of(await find_snapshot(node, snapshot))


@router.delete("/snapshot", status_code=204)
async def remove(snapshot: Reference, node: NodeDep) -> None:
    snapshot = await node.steps.resolve(snapshot)
    await find_snapshot(node, snapshot)
    node.snapshots.remove(snapshot)


@router.post("/logins/check")
async def try_login(body: Login, request: Request) -> dict[str, str]:
    """Return the `host` to save a login under. The node keeps nothing."""
    if body.login is None:
        return {"host": parse_host(body.registry)}
    access = access_for(request, body.access)
    return {"host": await asyncio.to_thread(check_login, body.registry, body.login, access)}
