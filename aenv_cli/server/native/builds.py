"""Builds of Dockerfiles, and pulls that go on without their caller."""

import asyncio
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Base64Bytes, Field

from aenv_cli.errors import Conflict, InvalidInput, error_class
from aenv_cli.registry.access import Access
from aenv_cli.registry.reference import parse_source
from aenv_cli.runtime.build import Build, DockerfilePlan, PullPlan, Secrets
from aenv_cli.runtime.build.names import DEFAULT_TAG, split_tag
from aenv_cli.runtime.build.service import Plan
from aenv_cli.runtime.build.uploads import UPLOAD_LIMIT
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.templates import Readiness
from aenv_cli.server.context import NodeDep, access_for, limited
from aenv_cli.server.dispatch import (
    NEW_BUILD,
    About,
    Dispatch,
    Does,
    about_template,
)
from aenv_cli.server.native.routing import Reference, native_router
from aenv_cli.server.native.sandboxes import Sized
from aenv_cli.server.native.snapshots import Pull
from aenv_cli.server.native.streams import Stream, Streamed
from aenv_cli.server.views import SnapshotInfo, Text, Variables, info_of

router = native_router()

_POLL_SECONDS = 0.1
_LINES_AT_ONCE = 500

BuildId = Annotated[Text, Query(alias="build")]


class NewDockerfileBuild(Sized):
    dockerfile: Text
    # NAME or NAME:TAG, all with the same NAME.
    names: list[Text] = Field(min_length=1)
    context: Text = ""
    arguments: Variables = {}
    target: Text = ""
    image: Text = ""
    no_cache: bool = False
    start_cmd: Text = ""
    ready_cmd: Text = ""
    probe: int = Field(default=0, ge=0, le=0xFFFF)
    timeout: int = Field(default=600, ge=1, lt=1 << 31)
    secrets: dict[Text, Base64Bytes] = Field(default={}, repr=False)
    # What the context holds for ONBUILD triggers. A client that sends this can be asked for more.
    trigger_paths: list[Text] | None = None


@router.get("/builds/context")
@Dispatch(About.BUILD_CONTEXT, by=("key",))
async def has_context(key: Text, node: NodeDep) -> dict[str, bool]:
    return {"present": node.builds.uploads.has(key)}


@router.put("/builds/context", status_code=204)
@Dispatch(About.BUILD_CONTEXT, by=("key",))
async def upload_context(key: Text, node: NodeDep, request: Request) -> None:
    """Take a tar, which may be compressed."""
    await node.builds.uploads.receive(key, limited(request, UPLOAD_LIMIT).stream())


def _begin(node: Node, references: list[str], plan: Plan, access: Access) -> dict[str, str]:
    names, tags = zip(*map(split_tag, references), strict=True)
    if len(set(names)) > 1:
        raise InvalidInput("a build makes one template, so its names may differ in their tags only")
    build = node.builds.reserve(names[0], [tag or DEFAULT_TAG for tag in tags])
    node.builds.start(build.id, plan, access)
    return {"buildID": build.id, "name": references[0]}


@router.post("/builds", status_code=202, response_model=dict[str, str])
@NEW_BUILD
async def build(body: NewDockerfileBuild, node: NodeDep, request: Request) -> dict[str, str] | Response:
    """Start a build, or answer 200 with the `triggerPaths` that its context must hold first."""
    plan = DockerfilePlan(
        text=body.dockerfile,
        context=body.context,
        arguments=body.arguments,
        target=body.target,
        image=body.image,
        shape=node.templates.settled(body.shape),
        force=body.no_cache,
        start_cmd=body.start_cmd,
        ready_cmd=body.ready_cmd,
        readiness=Readiness(body.probe, body.timeout),
        secrets=Secrets(body.secrets),
        trigger_paths=tuple(body.trigger_paths or ()),
    )
    access = access_for(request, body.access)
    if body.trigger_paths is not None and (more := await node.builds.paths_to_send(plan, access)):
        return JSONResponse({"triggerPaths": [*body.trigger_paths, *more]})
    return _begin(node, body.names, plan, access)


@router.post("/builds/pull", status_code=202)
@Dispatch(uses_snapshots=True, does=Does.START_BUILD)
async def pull(body: Pull, node: NodeDep, request: Request) -> dict[str, str]:
    access = access_for(request, body.access)
    parse_source(body.source, access)
    return _begin(
        node, [body.name or node.templates.default_name(body.recipe)], PullPlan(body.recipe), access
    )


@router.delete("/build", status_code=204)
@about_template("build")
async def cancel(build_id: BuildId, node: NodeDep) -> None:
    node.builds.cancel(build_id)


def _last_build(node: Node, reference: str) -> Build | None:
    name, tag = node.tags.split(reference)
    of_name = (build for build in node.builds.of_name(name) if not tag or tag in build.tags)
    return node.builds.look_up(reference) or next(of_name, None)


@router.get("/build/watch")
@about_template("template", Does.REPORT_BUILD)
async def watch(template: Reference, node: NodeDep) -> Response:
    """Stream the log of a build, or of a template's last one, and then the template."""
    first = _last_build(node, template)

    async def work(stream: Stream) -> SnapshotInfo:
        if first is None:
            return info_of(node.snapshots.find(node.tags.target(template)))
        offset = 0
        while True:
            build = node.builds.get(first.id)
            lines = node.builds.lines(build, offset, _LINES_AT_ONCE)
            offset += len(lines)
            if shown := [line.message for line in lines if line.level != "error"]:
                await stream.event(shown)
            elif build.status == "error":
                raise error_class(build.error_code)(build.error, hint=build.hint or None)
            elif build.status == "ready":
                if not node.templates.knows(build.snapshot_id):
                    raise Conflict(f"the build of {build.name} was done, but has been removed or replaced")
                return info_of(node.snapshots.get(build.snapshot_id))
            else:
                await asyncio.sleep(_POLL_SECONDS)

    return Streamed(work)
