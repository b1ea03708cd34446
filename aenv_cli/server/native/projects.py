"""Projects, their keys, and the templates that the operator shares with them."""

from datetime import datetime
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from aenv_cli.errors import Conflict, InvalidInput
from aenv_cli.runtime.build.names import split_tag
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import Grant, within
from aenv_cli.runtime.tenancy import Key, Project
from aenv_cli.server.context import NodeDep
from aenv_cli.server.dispatch import About, Dispatch
from aenv_cli.server.native.routing import Body, native_router
from aenv_cli.server.rows import every_sandbox
from aenv_cli.server.views import Text, Wire

router = native_router(dispatch=Dispatch(About.ANYWHERE, by=(), uses_snapshots=True))

Quota = Annotated[int, Field(ge=0, lt=1 << 40)] | None


class NewKey(Body):
    name: Text
    project: Text


class KeyRow(Wire):
    key_id: str
    name: str
    project: str
    ending: str
    created_at: datetime
    # Only in the answer that makes it.
    key: str = ""


class Amounts(Wire):
    sandboxes: int | None
    memory_mb: int | None
    disk_mb: int | None


class ProjectRow(Wire):
    name: str
    created_at: datetime
    grants: list[str]
    # A null is no limit.
    quota: Amounts
    used: Amounts


class ProjectChange(Body):
    # One that is left out stays, and a null is no limit.
    sandboxes: Quota = None
    memory_mb: Quota = None
    disk_mb: Quota = None
    grant: list[Grant] = []
    revoke: list[Grant] = []


def _key_row(key: Key) -> KeyRow:
    return KeyRow(key_id=key.id, **key.model_dump(exclude={"id"}))


async def _project_row(node: Node, project: Project) -> ProjectRow:
    live, stored = await node.running_quota.live(project.name), await node.disk_quota.used(project.name)
    return ProjectRow(
        name=project.name,
        created_at=project.created_at,
        grants=list(project.grants),
        quota=Amounts(sandboxes=project.sandboxes, memory_mb=project.memory_mb, disk_mb=project.disk_mb),
        used=Amounts(sandboxes=len(live), memory_mb=sum(live.values()), disk_mb=-(-stored >> 20)),
    )


@router.post("/keys", status_code=201)
async def create_key(body: NewKey, node: NodeDep) -> KeyRow:
    """No other answer has the `key`. A project that is new is made."""
    key, secret = await node.projects.create_key(body.name, body.project)
    return _key_row(key).model_copy(update={"key": secret})


@router.get("/keys")
async def list_keys(node: NodeDep) -> list[KeyRow]:
    return [*map(_key_row, await node.projects.keys())]


@router.delete("/keys", status_code=204)
async def remove_key(key: Text, node: NodeDep) -> None:
    """By its ID, its name, or PROJECT~NAME."""
    await node.projects.remove_key(key)


@router.get("/projects")
async def list_projects(node: NodeDep) -> list[ProjectRow]:
    """A project's key gets its own."""
    return [await _project_row(node, one) for one in await node.projects.all()]


@router.patch("/projects")
async def set_project(project: Text, body: ProjectChange, node: NodeDep) -> ProjectRow:
    """Change a project's quotas and grants. One that is new is made."""
    if both := {*body.grant} & {*body.revoke}:
        raise InvalidInput(f"{min(both)} is both granted and revoked", hint="leave one of them out")
    quotas = body.model_dump(exclude={"grant", "revoke"}, exclude_unset=True)
    return await _project_row(node, await node.projects.set(project, quotas, body.grant, body.revoke))


@router.delete("/projects", status_code=204)
async def remove_project(project: Text, node: NodeDep, request: Request) -> None:
    """Only one that has nothing left, which the next project of that name would get."""
    if left := await _left_in(node, request, project):
        raise Conflict(f"project {project} still has {' and '.join(left)}", hint="remove them first")
    await node.projects.remove(project)


async def _left_in(node: Node, request: Request, project: str) -> list[str]:
    with within(project):
        found = {
            "sandboxes": any(await every_sandbox(request, Response(), lambda _: True, token="")),
            "templates or snapshots": any(node.snapshots.newest_first(["template", "snapshot"])),
            "volumes": bool(await node.volumes.all()),
            "networks": bool(await node.networks.all()),
            "secrets": bool(await node.secrets.all()),
        }
    return [what for what, is_left in found.items() if is_left and project]


@router.get("/shared")
async def list_shared(node: NodeDep) -> list[str]:
    return await node.projects.shared()


@router.put("/shared", status_code=204)
async def share(name: Text, node: NodeDep) -> None:
    """Let every project use what a name, and each of its tags, stands for now and later."""
    await share_template(node, name)


async def share_template(node: Node, name: str) -> None:
    if not any(name == one or name == split_tag(one)[0] for one in node.snapshots.names()):
        found = node.snapshots.find(name)
        known = f"it is called {found.label}" if found.names else "`docker tag` gives it one"
        raise InvalidInput(f"a template is shared by its name, and {name!r} is none", hint=known)
    await node.projects.share(name)


@router.delete("/shared", status_code=204)
async def unshare(name: Text, node: NodeDep) -> None:
    await node.projects.unshare(name)
