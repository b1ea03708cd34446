"""The builds that a template's tags stand for. A tag has one, since a build goes with its last tag."""

import uuid
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Query
from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from aenv_cli.errors import InvalidInput
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.paging import Limit
from aenv_cli.server.control.templates_views import Family
from aenv_cli.server.dispatch import about_template
from aenv_cli.server.views import Wire

router = api_router("templates", dispatch=about_template("reference"))


class Assignment(Wire):
    # Unlike E2B's other IDs, these end in `Id`.
    model_config = ConfigDict(alias_generator=to_camel)

    assignment_id: str
    build_id: str
    assigned_at: datetime
    build_created_at: datetime
    build_finished_at: datetime


class Group(Wire):
    tag: str
    assignments: list[Assignment]
    has_more: bool


def _assignments(family: Family) -> dict[str, Assignment]:
    builds = {build.snapshot_id: build for build in family.builds}
    return {
        tag: Assignment(
            assignment_id=str(uuid.uuid5(uuid.NAMESPACE_OID, f"{snapshot.id}:{tag}")),
            build_id=builds[snapshot.id].id,
            assigned_at=snapshot.manifest.created,
            build_created_at=builds[snapshot.id].created_at,
            build_finished_at=builds[snapshot.id].updated_at,
        )
        for tag, snapshot in family.tags.items()
    }


@router.get("/templates/{reference:path}/tags/groups")
async def list_tag_groups(
    reference: str,
    node: NodeDep,
    limit: Annotated[Limit, Query(alias="tagsLimit")] = 25,
    cursor: Annotated[str, Query(alias="tagsCursor")] = "",
    search: str = "",
    sort: Literal["latest_desc", "latest_asc", "name_asc", "name_desc"] = "latest_desc",
) -> dict[str, list[Group] | str | None]:
    """The cursor is the last tag of the page before."""
    found = _assignments(Family.find(node, reference))
    tags = sorted(tag for tag in found if search.lower() in tag.lower())
    if sort.startswith("latest"):
        tags.sort(key=lambda tag: found[tag].assigned_at)
    if sort.endswith("desc"):
        tags.reverse()
    if cursor and cursor not in tags:
        raise InvalidInput("tagsCursor is not one of the template's tags", hint="list them from the start")
    rest = tags[tags.index(cursor) + 1 :] if cursor else tags
    groups = [Group(tag=tag, assignments=[found[tag]], has_more=False) for tag in rest[:limit]]
    return {"tags": groups, "nextCursor": rest[limit - 1] if len(rest) > limit else None}


@router.get("/templates/{reference:path}/tags/{tag}/assignments")
async def list_tag_assignments(reference: str, tag: str, node: NodeDep) -> dict[str, list[Assignment] | None]:
    found = _assignments(Family.find(node, reference))
    return {"data": [found[tag]] if tag in found else [], "nextCursor": None}
