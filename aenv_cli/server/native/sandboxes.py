"""A sandbox's life. Unlike E2B's routes these show crashes, take names, and allow a pause to be repeated."""

from typing import Annotated, Literal

from fastapi import Query, Request, Response
from pydantic import Field

from aenv_cli.errors import AenvError, InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.progress import Progress
from aenv_cli.runtime.deadlines import deadline_in
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox, SandboxOptions, Snapshot, check_name
from aenv_cli.runtime.templates import Shape
from aenv_cli.server.context import NodeDep, access_for
from aenv_cli.server.control.lifecycle import SecondsOrZero
from aenv_cli.server.errors import error_body
from aenv_cli.server.native.routing import Body, Reference, describe, native_router
from aenv_cli.server.native.streams import jsonable, with_progress
from aenv_cli.server.views import Detail, Listed, SnapshotInfo, Text, Variables, info_of, listed_of

router = native_router()


class Sized(Body):
    cpu_count: int = 0
    memory_mb: int = 0
    disk_size_mb: int = 0
    init: Text = ""
    access: Access = Access()

    @property
    def shape(self) -> Shape:
        return Shape(self.cpu_count, self.memory_mb, self.disk_size_mb, self.init)


class Start(Sized):
    target: Text = ""
    name: Text = ""
    cold: bool = False
    timeout: SecondsOrZero = 300
    on_timeout: Literal["pause", "kill"] = "pause"
    env_vars: Variables = Field(default_factory=dict)
    metadata: dict[Text, Text] = Field(default_factory=dict)
    secure: bool = False
    internet: bool = True
    allow_out: list[Text] = Field(default_factory=list)
    deny_out: list[Text] = Field(default_factory=list)

    def options(self) -> SandboxOptions:
        egress = EgressRules.parse(self.allow_out, self.deny_out, self.internet)
        lists = {"allowOut": self.allow_out, "denyOut": self.deny_out}
        shown = {"network": lists, "allowInternetAccess": self.internet}
        return SandboxOptions.model_validate(
            {
                **self.model_dump(include={"name", "timeout", "on_timeout", "metadata", "secure"}),
                "env": self.env_vars,
                "egress": egress,
                "extra": shown if egress != EgressRules() else {},
            }
        )


class Pause(Body):
    sync: bool = False


class Resume(Body):
    timeout: SecondsOrZero | None = None
    cold: bool = False


class Timeout(Body):
    timeout: SecondsOrZero


class Fork(Body):
    count: int = Field(default=1, ge=1)
    timeout: SecondsOrZero | None = None


class NewSnapshot(Body):
    name: Text = ""
    sync: bool = False


class Rollback(Body):
    snapshot: Text


@router.post("/sandboxes")
async def start(body: Start, node: NodeDep, request: Request) -> Response:
    """Stream the progress of a pull, if the target needs one, and then the sandbox."""
    access, options, shape = access_for(request, body.access), body.options(), body.shape
    if body.name:  # Before a pull that may take minutes.
        check_name(body.name)
        node.catalog.sandboxes.check_name_is_free(body.name)

    async def work(progress: Progress) -> Detail:
        template = None
        if body.cold:
            snapshot = await node.templates.cold(_disk_of(node, body.target), shape, access, progress)
        else:
            template = await node.templates.resolve(body.target, access, progress, pull=True)
            snapshot = await node.templates.warm(template, shape)
        return describe(node, await node.sandboxes.start(snapshot, options, template=template))

    return with_progress(work)


def _disk_of(node: Node, target: str) -> str | Snapshot:
    sandbox = None if node.catalog.snapshots.find(target) else node.catalog.sandboxes.find(target)
    if sandbox is None:
        return target
    if sandbox.state == "running":
        raise InvalidInput(
            f"sandbox {sandbox.id} is running, so its disk is still changing",
            hint=f"`aenv snapshot {sandbox.id}` saves it; start that snapshot with --cold",
        )
    return node.sandboxes.newest_disk(sandbox)


def _has_labels(sandbox: Sandbox, labels: list[str]) -> bool:
    metadata = sandbox.options.metadata
    wanted = (label.partition("=") for label in labels)
    return all(key in metadata and (not equals or metadata[key] == value) for key, equals, value in wanted)


@router.get("/sandboxes")
async def list_sandboxes(
    node: NodeDep,
    state: Literal["running", "paused", "crashed"] | None = None,
    label: Annotated[list[str] | None, Query(description="KEY or KEY=VALUE; all must match.")] = None,
) -> list[Listed]:
    table = node.catalog.sandboxes
    rows = [
        row
        for row in (table.by_start([state]) if state else table.by_start())
        if _has_labels(row, label or [])
    ]
    rows.sort(key=lambda row: row.created_at, reverse=True)
    return [listed_of(row, show_crashed=True) for row in rows]


@router.get("/sandbox")
async def get(sandbox: Reference, node: NodeDep) -> Detail:
    return describe(node, node.sandboxes.find(sandbox))


@router.delete("/sandbox", status_code=204)
async def remove(sandbox: Reference, node: NodeDep) -> None:
    await node.sandboxes.remove(sandbox)


@router.post("/sandbox/pause")
async def pause(sandbox: Reference, body: Pause, node: NodeDep) -> Detail:
    await node.sandboxes.pause(sandbox)
    if body.sync:
        await node.janitor.flush()
    return describe(node, node.sandboxes.find(sandbox))


@router.post("/sandbox/resume")
async def resume(sandbox: Reference, body: Resume, node: NodeDep) -> Detail:
    record, resumed = await node.sandboxes.resume(sandbox, timeout=body.timeout, cold=body.cold)
    if body.cold and not resumed:
        raise InvalidInput(f"sandbox {record.id} is running", hint="pause it before a cold resume")
    if not resumed and body.timeout is not None:
        record = await node.sandboxes.set_deadline(record.id, deadline_in(body.timeout))
    return describe(node, record)


@router.post("/sandbox/timeout")
async def set_timeout(sandbox: Reference, body: Timeout, node: NodeDep) -> Detail:
    """0 is never."""
    return describe(node, await node.sandboxes.set_deadline(sandbox, deadline_in(body.timeout)))


@router.post("/sandbox/fork")
async def fork(sandbox: Reference, body: Fork, node: NodeDep) -> list[dict[str, object]]:
    """Each item holds a `sandbox` or an `error`."""
    return [
        {"error": error_body(child)}
        if isinstance(child, AenvError)
        else {"sandbox": jsonable(describe(node, child))}
        for child in await node.sandboxes.fork(sandbox, body.count, timeout=body.timeout)
    ]


@router.post("/sandbox/snapshot")
async def snapshot(sandbox: Reference, body: NewSnapshot, node: NodeDep) -> SnapshotInfo:
    saved = await node.sandboxes.snapshot(sandbox, name=body.name)
    if body.sync:
        await node.janitor.flush()
    return info_of(node.snapshots.get(saved.id))


@router.post("/sandbox/rollback")
async def rollback(sandbox: Reference, body: Rollback, node: NodeDep) -> Detail:
    return describe(node, await node.sandboxes.rollback(sandbox, body.snapshot))
