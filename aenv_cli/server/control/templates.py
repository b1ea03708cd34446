"""Templates as E2B lists and deletes them. A name may hold slashes, so the routes' order matters."""

from collections.abc import Iterator
from typing import Annotated

from fastapi import Query, Response

from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.paging import PAGE_LIMIT, Cursor, Limit, NextToken, cursor_of, page
from aenv_cli.server.control.templates_views import BuildSummary, Family, TemplateInfo
from aenv_cli.server.dispatch import (
    about_template,
)
from aenv_cli.server.native.projects import share_template
from aenv_cli.server.views import Wire

router = api_router("templates", dispatch=about_template("reference"))

Filter = Annotated[list[str] | None, Query(description="Several are joined by commas.")]


class Update(Wire):
    public: bool | None = None


class Updated(Wire):
    names: list[str]


def _listed(node: Node, before: Cursor | None) -> Iterator[tuple[Snapshot, Family]]:
    for snapshot in node.snapshots.newest_first(["template", "snapshot"], before=before):
        family = Family.of(node, snapshot)
        if family.current and family.current.id == snapshot.id:
            yield snapshot, family


@router.get("/v2/templates")
async def list_templates(
    node: NodeDep, response: Response, limit: Limit = PAGE_LIMIT, next_token: NextToken = ""
) -> list[TemplateInfo]:
    """List what a sandbox can start from: what was built, what was pulled, and snapshots."""
    rows = _listed(node, cursor_of(next_token))
    shown = page(rows, limit, response, lambda row: (row[0].manifest.created, row[0].id))
    return [family.info() for _, family in shown]


@router.get("/templates")
async def list_all_templates(node: NodeDep) -> list[TemplateInfo]:
    return [family.info() for _, family in _listed(node, None)]


@router.get("/default-templates")
async def list_default_templates(node: NodeDep) -> list[TemplateInfo]:
    """List the built-in templates that have been made."""
    families = (Family.named(node, name) for name in BUILTINS)
    return sorted((one.info() for one in families if one.tags), key=lambda info: info.template_id)


@router.get("/templates/{reference:path}/builds")
async def list_builds(
    reference: str,
    node: NodeDep,
    response: Response,
    statuses: Filter = None,
    tags: Filter = None,
    limit: Limit = PAGE_LIMIT,
    next_token: NextToken = "",
) -> list[BuildSummary]:
    wanted_statuses, wanted_tags = (
        {word for text in given or () for word in text.split(",")} for given in (statuses, tags)
    )
    rows = (
        build
        for build in _builds(Family.find(node, reference), next_token)
        if (not wanted_statuses or build.status in wanted_statuses)
        and (not wanted_tags or wanted_tags & {*build.tags})
    )
    return page(rows, limit, response, _position)


@router.get("/v2/templates/{reference:path}")
async def get_template(reference: str, node: NodeDep) -> TemplateInfo:
    return Family.find(node, reference).info()


@router.get("/templates/{reference:path}")
async def get_with_builds(
    reference: str, node: NodeDep, response: Response, limit: Limit = PAGE_LIMIT, next_token: NextToken = ""
) -> TemplateInfo:
    family = Family.find(node, reference)
    info = family.info()
    info.builds = page(_builds(family, next_token), limit, response, _position)
    return info


@router.patch("/templates/{reference:path}")
@router.patch("/v2/templates/{reference:path}")
async def update(reference: str, body: Update, node: NodeDep) -> Updated:
    """A public template is one that the operator shares with every project."""
    family = Family.find(node, reference)
    names = family.info().names
    if body.public:
        for name in names or [family.name]:
            await share_template(node, name)
    elif body.public is False:
        for name in {*names}.intersection(await node.projects.shared()):
            await node.projects.unshare(name)
    return Updated(names=names)


@router.delete("/templates/{reference:path}", status_code=204)
async def delete(reference: str, node: NodeDep) -> None:
    """Delete one tag, or a template with all its tags and builds. Sandboxes keep what they use."""
    node.tags.delete(reference)


def _position(build: BuildSummary) -> Cursor:
    return build.created_at, build.build_id


def _builds(family: Family, token: str) -> list[BuildSummary]:
    before = cursor_of(token)
    return [build for build in map(family.summary, family.builds) if not before or _position(build) < before]
