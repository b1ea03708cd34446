"""A sandbox's life. Unlike E2B's routes these show crashes, take names, and allow a pause to be repeated."""

from functools import partial
from ipaddress import IPv4Address
from typing import Annotated, Literal

from fastapi import Query, Request, Response
from pydantic import Field, IPvAnyAddress

from aenv_cli.architectures import Architecture, parse_platform
from aenv_cli.errors import AenvError, Forbidden, InvalidInput, NotFound, RemoteError
from aenv_cli.registry.access import Access, LentAccess
from aenv_cli.registry.progress import Progress
from aenv_cli.runtime.egress import parse_domains
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project, require
from aenv_cli.runtime.records import PublishedPort, Sandbox, SandboxOptions, Snapshot, Status, has_labels
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.templates import Shape
from aenv_cli.server.context import NodeDep, access_for, is_local
from aenv_cli.server.control.creation import Seconds
from aenv_cli.server.control.extension import CheckedParams
from aenv_cli.server.control.paging import NextToken
from aenv_cli.server.dispatch import (
    NEW_SANDBOX,
    USES_SNAPSHOTS,
    Dispatch,
    Does,
)
from aenv_cli.server.errors import error_body
from aenv_cli.server.native.main_processes import Main, run_main
from aenv_cli.server.native.networks import JoinBody
from aenv_cli.server.native.routing import (
    Body,
    Described,
    Row,
    SandboxId,
    describe,
    describe_saved,
    find_snapshot,
    native_router,
    row_of,
    suggesting,
)
from aenv_cli.server.native.streams import jsonable, with_progress
from aenv_cli.server.native.volumes import NewMount, checked_mounts
from aenv_cli.server.rows import every_sandbox
from aenv_cli.server.views import SnapshotInfo, Text, Variables

router = native_router()
# A stop may take a while, and these need no machine to start.
router_while_draining = native_router(while_draining=True)

PORT_LIMIT = 64
_FIRST_UNPRIVILEGED_PORT = 1024


class Sized(Body):
    cpu_count: int = 0
    memory_mb: int = 0
    disk_size_mb: int = 0
    init: Text = ""
    platform: Text = ""
    access: LentAccess = LentAccess()

    @property
    def shape(self) -> Shape:
        return Shape(
            self.cpu_count, self.memory_mb, self.disk_size_mb, self.init, parse_platform(self.platform)
        )


class Publish(Body):
    address: IPvAnyAddress = IPv4Address("127.0.0.1")
    # 0 takes a free one.
    host_port: int = Field(default=0, ge=0, le=0xFFFF)
    guest_port: int = Field(ge=1, le=0xFFFF)


class Start(Sized):
    target: Text = ""
    name: Text = ""
    cold: bool = False
    timeout: Seconds = 300
    on_timeout: Literal["pause", "kill"] = "pause"
    env_vars: Variables = Field(default_factory=dict)
    metadata: dict[Text, Text] = Field(default_factory=dict)
    idle_pause: Seconds | None = None
    ports: list[Publish] = Field(default_factory=list, max_length=PORT_LIMIT)
    secure: bool = False
    record: bool = False
    main: Main | None = None
    networks: list[JoinBody] = Field(default_factory=list)
    mounts: list[NewMount] = Field(default_factory=list)
    extension_params: CheckedParams | None = None
    # Without any of these three, a snapshot's sandbox has the rules of the one that it was taken of.
    internet: bool | None = None
    allow_out: list[Text] = Field(default_factory=list)
    deny_out: list[Text] = Field(default_factory=list)
    # For each domain, what the proxy adds to its requests.
    headers: dict[Text, dict[Text, Text]] = Field(default_factory=dict)

    async def options(self, node: Node) -> SandboxOptions:
        chosen = self.model_dump(include={"name", "timeout", "on_timeout", "metadata", "secure", "record"})
        if self.extension_params is not None:
            chosen["extension_params"] = self.extension_params
        if self.internet is not None or self.allow_out or self.deny_out:
            chosen["egress"] = EgressRules.parse(self.allow_out, self.deny_out, self.internet is not False)
            if chosen["egress"] != EgressRules():
                lists = {"allowOut": self.allow_out, "denyOut": self.deny_out}
                chosen["extra"] = {"network": lists, "allowInternetAccess": self.internet is not False}
        domains = parse_domains({domain: [headers] for domain, headers in self.headers.items()})
        if proxy := await node.egress.rules(current_project(), domains, None):
            chosen["egress"] = chosen.get("egress", EgressRules()).model_copy(update={"proxy": proxy})
        idle_pause = node.settings.idle_pause if self.idle_pause is None else self.idle_pause
        return SandboxOptions(**chosen, env=self.env_vars, idle_pause=idle_pause)


class Pause(Body):
    sync: bool = False


class Resume(Body):
    timeout: Seconds | None = None
    cold: bool = False


class Timeout(Body):
    timeout: Seconds


class Fork(Body):
    count: int = Field(default=1, ge=1)
    timeout: Seconds | None = None
    # Both join the parent's.
    metadata: dict[Text, Text] = Field(default_factory=dict)
    env_vars: Variables = Field(default_factory=dict)


class NewSnapshot(Body):
    name: Text = ""
    sync: bool = False
    # They join the sandbox's.
    labels: dict[Text, Text] = Field(default_factory=dict)
    # 0 is never.
    expires_in: Seconds = 0


class Rollback(Body):
    snapshot: Text


def check_host_ports(request: Request, ports: list[int]) -> None:
    if ports:
        require("host-ports", "publish a port on the host")
    if not is_local(request.scope) and any(0 < port < _FIRST_UNPRIVILEGED_PORT for port in ports):
        raise Forbidden(
            f"a remote caller cannot publish on a port below {_FIRST_UNPRIVILEGED_PORT}",
            hint="choose a higher one",
        )


@router.post("/sandboxes")
@NEW_SANDBOX
async def start(body: Start, node: NodeDep, request: Request) -> Response:
    """Stream the progress of a pull, if the target needs one, and then the sandbox."""
    shape, access = body.shape, partial(access_for, request, body.access)
    options = await body.options(node)
    node.sandboxes.check_name(body.name)  # Before a pull that may take minutes.
    target = await node.steps.resolve(body.target)
    check_host_ports(request, [port.host_port for port in body.ports])
    mounts = await checked_mounts(node, request, body.mounts)
    asked = tuple(PublishedPort(**port.model_dump(mode="json")) for port in body.ports)

    async def work(options: SandboxOptions, progress: Progress) -> Described:
        # A main process takes its ports anew at each of its starts.
        with node.ports.reserving(() if body.main else asked) as reserved:
            template = None
            if body.cold:
                snapshot = await node.templates.cold(_disk_of(node, target), shape, access(), progress)
            else:
                template = node.templates.look_up(target, shape.architecture) if target else None
                template = template or await _template(node, target, shape.architecture, access(), progress)
                snapshot = await node.templates.warm(template, shape)
            published = options.model_copy(update={"mounts": mounts, "ports": reserved or asked})
            if body.main:
                return describe(node, await run_main(node, snapshot, published, body.main, template))
            return describe(node, await node.sandboxes.start(snapshot, published, template=template))

    async def work_on_networks(progress: Progress) -> Described:
        async with node.networks.joining([one.join for one in body.networks]) as networks:
            joined = options.model_copy(update={"networks": networks})
            if joined.is_internal and body.allow_out:
                raise InvalidInput(
                    f"cannot allow egress to {body.allow_out[0]}: its networks are internal",
                    hint="put the sandbox on a second network that has a way out",
                )
            return await work(joined, progress)

    return with_progress(work_on_networks if body.networks else partial(work, options))


async def _template(
    node: Node, target: str, architecture: Architecture | None, access: Access, progress: Progress
) -> Snapshot:
    try:
        return await node.templates.resolve(target, access, progress, pull=True, architecture=architecture)
    except (NotFound, RemoteError, InvalidInput) as error:
        if any(mark in target for mark in "/:@"):
            raise
        if not isinstance(error, NotFound):
            error = type(error)(f"no template or snapshot {target!r}, and {error}", hint=error.hint)
        if node.sandboxes.look_up(target):
            error.hint = f"{target!r} is a sandbox: `aenv resume` wakes it, and `aenv fork` copies it"
        raise suggesting(error, target, ["tiny", *node.snapshots.names()]) from None


def _disk_of(node: Node, target: str) -> str | Snapshot:
    is_sandbox = not node.snapshots.look_up(target) and node.sandboxes.look_up(target)
    return node.sandboxes.saved_disk(target) if is_sandbox else target


@router_while_draining.get("/sandboxes", response_model=list[Row])
async def list_sandboxes(
    request: Request,
    response: Response,
    next_token: NextToken = "",
    state: Status | None = None,
    label: Annotated[list[str] | None, Query(description="KEY or KEY=VALUE; all must match.")] = None,
) -> Response:
    def keep(row: Sandbox) -> bool:
        return state in (None, row.status) and has_labels(row.options.metadata, label or [])

    # Each becomes text at once: 10,000 held as objects would grow the node by 50 MB, which it keeps.
    rows = [
        (row.created_at, row_of(row).model_dump_json(by_alias=True, exclude_unset=True).encode())
        for row in await every_sandbox(request, response, keep, token=next_token)
    ]
    rows.sort(key=lambda row: row[0], reverse=True)
    body = b"[%b]" % b",".join(text for _, text in rows)
    return Response(body, media_type="application/json", headers=response.headers)


@router_while_draining.get("/sandbox")
@Dispatch(does=Does.SHOW_SANDBOX)
async def get(sandbox: SandboxId, node: NodeDep) -> Described:
    return describe(node, node.sandboxes.find(sandbox))


@router_while_draining.delete("/sandbox", status_code=204)
@Dispatch(does=Does.REMOVE_SANDBOX)
async def remove(sandbox: SandboxId, node: NodeDep) -> None:
    await node.sandboxes.remove(sandbox)


@router.post("/sandbox/pause")
async def pause(sandbox: SandboxId, body: Pause, node: NodeDep) -> Described:
    # A resume would not go on with its main process, but run that anew.
    if (record := node.sandboxes.find(sandbox)).is_stopped:
        raise not_running(record)
    await node.sandboxes.pause(sandbox)
    if body.sync:
        await node.sandboxes.make_durable(sandbox)
    return describe(node, node.sandboxes.find(sandbox))


@router.post("/sandbox/resume")
@Dispatch(does=Does.RESUME_SANDBOX)
async def resume(sandbox: SandboxId, body: Resume, node: NodeDep) -> Described:
    if (record := node.sandboxes.find(sandbox)).is_stopped:
        return describe(node, await node.containers.run(sandbox, timeout=body.timeout))
    node.containers.keep_awake(record.id)
    record, resumed = await node.sandboxes.resume(sandbox, timeout=body.timeout, cold=body.cold)
    if body.cold and not resumed:
        raise InvalidInput(f"sandbox {record.id} is running", hint="pause it before a cold resume")
    if not resumed and body.timeout is not None:
        record = await node.sandboxes.set_deadline(record.id, deadline_in(body.timeout))
    return describe(node, record)


@router.post("/sandbox/timeout")
async def set_timeout(sandbox: SandboxId, body: Timeout, node: NodeDep) -> Described:
    """0 is never."""
    return describe(node, await node.sandboxes.set_deadline(sandbox, deadline_in(body.timeout)))


@router.post("/sandbox/fork")
async def fork(sandbox: SandboxId, body: Fork, node: NodeDep) -> list[dict[str, object]]:
    """Each item holds a `sandbox` or an `error`."""
    return [
        {"error": error_body(child)}
        if isinstance(child, AenvError)
        else {"sandbox": jsonable(describe(node, child))}
        for child in await node.sandboxes.fork(
            sandbox, body.count, timeout=body.timeout, labels=body.metadata, env=body.env_vars
        )
    ]


@router.post("/sandbox/snapshot")
@USES_SNAPSHOTS
async def snapshot(sandbox: SandboxId, body: NewSnapshot, node: NodeDep) -> SnapshotInfo:
    saved = await node.sandboxes.snapshot(
        sandbox, name=body.name, labels=body.labels, expires_in=body.expires_in
    )
    return await describe_saved(node, saved, sync=body.sync)


@router.post("/sandbox/rollback")
@USES_SNAPSHOTS
async def rollback(sandbox: SandboxId, body: Rollback, node: NodeDep) -> Described:
    target = await find_snapshot(node, body.snapshot)
    return describe(node, await node.sandboxes.rollback(sandbox, target.id))
