"""The routes that the template builder of E2B's SDKs calls, in the order in which it calls them."""

import hashlib
import hmac
import json
import time
from datetime import datetime
from typing import Annotated, Literal, get_args

from fastapi import Query, Request, Response
from pydantic import Field

from aenv_cli.errors import Forbidden, InvalidInput, NotFound
from aenv_cli.registry.access import Access, AwsKeys, RegistryLogin
from aenv_cli.registry.reference import parse_image
from aenv_cli.runtime.build import Build, BuildStatus, LogLine, SdkPlan, SdkStep
from aenv_cli.runtime.build.sdk import StepType
from aenv_cli.runtime.build.uploads import UPLOAD_LIMIT
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project, within
from aenv_cli.runtime.templates import Shape
from aenv_cli.server.auth import SIGNED_PREFIX, same_secret
from aenv_cli.server.context import NodeDep, access_for, api_router, limited
from aenv_cli.server.control.telemetry import Level, Moment
from aenv_cli.server.control.templates_views import Family, TemplateInfo
from aenv_cli.server.dispatch import (
    NEW_BUILD,
    About,
    Dispatch,
    Does,
    about_template,
)
from aenv_cli.server.views import Text, Wire

router = api_router("templates", dispatch=about_template("reference"))

LINK_SECONDS = 3600
STEP_LIMIT = 1000
LOG_PAGE = 100
_EVERY_LINE = 1 << 31
_LEVELS = get_args(Level)
_UPLOADS = f"{SIGNED_PREFIX}build-files/"


class NewBuild(Wire):
    name: Text | None = None
    alias: Text | None = None
    tags: list[Text] | None = None
    cpu_count: int | None = None
    memory_mb: int | None = None


class Reserved(Wire):
    template_id: str
    build_id: str
    public: bool
    names: list[str]
    aliases: list[str]
    tags: list[str]


class UploadLink(Wire):
    present: bool
    url: str


class Step(Wire):
    type: StepType
    args: list[Text] = []
    force: bool | None = None
    files_hash: Text | None = None


class ImageRegistry(Wire):
    type: Literal["registry", "aws", "gcp"]
    username: Text = ""
    password: Text = ""
    service_account_json: Text = ""
    aws_access_key_id: Text = Field("", alias="awsAccessKeyId")
    aws_secret_access_key: Text = ""
    aws_region: Text = ""

    def login(self) -> RegistryLogin:
        if self.type == "aws":
            keys = AwsKeys(
                access_key=self.aws_access_key_id,
                secret_key=self.aws_secret_access_key,
                region=self.aws_region,
            )
            return RegistryLogin(aws=keys)
        if self.type == "gcp":
            return RegistryLogin(username="_json_key", password=self.service_account_json)
        return RegistryLogin(username=self.username, password=self.password)


class BuildStart(Wire):
    from_image: Text | None = None
    from_template: Text | None = None
    from_image_registry: ImageRegistry | None = None
    force: bool | None = None
    steps: Annotated[list[Step], Field(max_length=STEP_LIMIT)] | None = None
    start_cmd: Text | None = None
    ready_cmd: Text | None = None


class LogEntry(Wire):
    timestamp: datetime
    level: Level
    step: str
    message: str


class BuildLogs(Wire):
    logs: list[LogEntry]


class Reason(Wire):
    message: str
    step: str


class BuildState(Wire):
    template_id: str
    build_id: str
    status: BuildStatus
    logs: list[str]
    log_entries: list[LogEntry]
    reason: Reason | None = None


@router.post("/v3/templates", status_code=202)
@NEW_BUILD
async def reserve(body: NewBuild, node: NodeDep) -> Reserved:
    shape = Shape(body.cpu_count or 0, body.memory_mb or 0)
    build = node.builds.reserve(body.name or body.alias or "", body.tags or (), shape)
    return Reserved(
        template_id=build.template_id,
        build_id=build.id,
        public=False,
        names=[build.name],
        aliases=[build.name],
        tags=list(build.tags),
    )


@router.post("/v2/templates", status_code=202)
@NEW_BUILD
async def reserve_v2(body: NewBuild, node: NodeDep) -> TemplateInfo:
    """Older SDKs call this one."""
    reserved = await reserve(body, node)
    new = {"build_id": reserved.build_id, "names": reserved.names, "aliases": reserved.aliases}
    return Family.named(node, reserved.names[0]).info().model_copy(update=new)


def _signature(node: Node, project: str, key: str, expires: int) -> str:
    signed = json.dumps([project, key, expires]).encode()
    return hmac.new(node.builds.uploads.secret, signed, hashlib.sha256).hexdigest()


@router.get("/templates/{reference:path}/files/{key}", status_code=201)
@about_template("reference", Does.GIVE_UPLOAD_LINK)
async def upload_link(reference: str, key: str, node: NodeDep, request: Request) -> UploadLink:
    Family.find(node, reference)
    present, expires = node.builds.uploads.has(key), int(time.time()) + LINK_SECONDS
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
    project = current_project()
    query = f"expires={expires}&signature={_signature(node, project, key, expires)}"
    query += f"&project={project}" if project else ""
    return UploadLink(present=present, url=f"{scheme}://{request.url.netloc}{_UPLOADS}{key}?{query}")


@router.put(_UPLOADS + "{key}", status_code=204)
@Dispatch(About.UPLOAD_LINK, by=("signature",))
async def upload(
    key: str, node: NodeDep, request: Request, expires: int = 0, signature: str = "", project: str = ""
) -> None:
    """Take a tar, which may be compressed."""
    if not same_secret(signature, _signature(node, project, key, expires)) or expires < time.time():
        raise Forbidden("the upload link is wrong, or has expired", hint="ask for a new one")
    with within(project):
        await node.builds.uploads.receive(key, limited(request, UPLOAD_LIMIT).stream())


def _find_build(node: Node, reference: str, build_id: str) -> Build:
    name, _ = node.tags.split(reference)
    build = node.builds.look_up(build_id)
    for candidate in [build] if build and build.name == name else Family.named(node, name).builds:
        if candidate.id == build_id:
            return candidate
    raise NotFound(f"build {build_id!r} of template {reference!r} was not found")


@router.post("/v2/templates/{reference:path}/builds/{build_id}", status_code=202)
async def start(reference: str, build_id: str, body: BuildStart, node: NodeDep, request: Request) -> Response:
    build = _find_build(node, reference, build_id)
    if bool(body.from_image) == bool(body.from_template):
        raise InvalidInput("a build needs either fromImage or fromTemplate")
    logins = {}
    if body.from_image and body.from_image_registry:
        logins[parse_image(body.from_image).host] = body.from_image_registry.login()
    plan = SdkPlan(
        source=body.from_image or node.tags.target(body.from_template or ""),
        from_template=not body.from_image,
        steps=tuple(
            SdkStep(one.type, tuple(one.args), bool(one.force), one.files_hash or "")
            for one in body.steps or ()
        ),
        shape=Shape(build.cpus, build.memory_mb),
        force=bool(body.force),
        start_cmd=body.start_cmd or "",
        ready_cmd=body.ready_cmd or "",
    )
    node.builds.start(build.id, plan, access_for(request, Access(logins=logins)))
    return Response(status_code=202)


def _entry(line: LogLine) -> LogEntry:
    return LogEntry(timestamp=line.time, level=line.level, step=line.step, message=line.message)


def _whole_log(node: Node, build: Build, level: Level) -> list[LogLine]:
    shown = _LEVELS[_LEVELS.index(level) :]
    return [line for line in node.builds.lines(build, 0, _EVERY_LINE) if line.level in shown]


@router.get("/templates/{reference:path}/builds/{build_id}/logs")
async def logs(
    reference: str,
    build_id: str,
    node: NodeDep,
    cursor: Moment = None,
    limit: Annotated[int, Query(ge=0, le=LOG_PAGE)] = LOG_PAGE,
    direction: Literal["forward", "backward"] = "forward",
    level: Level = "debug",
) -> BuildLogs:
    """A build's log from the `cursor` on, a Unix time in milliseconds."""
    way = 1 if direction == "forward" else -1
    lines = [
        line
        for line in _whole_log(node, _find_build(node, reference, build_id), level)[::way]
        if cursor is None or way * (int(line.time.timestamp() * 1000) - cursor) >= 0
    ]
    return BuildLogs(logs=[_entry(line) for line in lines[:limit]])


@router.get("/templates/{reference:path}/builds/{build_id}/status")
@about_template("reference", Does.REPORT_BUILD)
async def status(
    reference: str,
    build_id: str,
    node: NodeDep,
    offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=1 << 31)] = 0,
    limit: Annotated[int, Query(ge=0, le=LOG_PAGE)] = LOG_PAGE,
    level: Level = "debug",
) -> BuildState:
    build = _find_build(node, reference, build_id)
    if level == "debug":  # The SDKs ask five times a second, so only the page is read.
        lines = node.builds.lines(build, offset, limit)
    else:
        lines = _whole_log(node, build, level)[offset : offset + limit]
    state = BuildState(
        template_id=build.template_id,
        build_id=build.id,
        status=build.status,
        logs=[line.message for line in lines],
        log_entries=[_entry(line) for line in lines],
    )
    if build.status == "error":
        hint = f" ({build.hint})" if build.hint else ""
        state.reason = Reason(message=build.error + hint, step=build.failed_step)
    return state
