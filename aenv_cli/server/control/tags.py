"""A template's names and tags. These routes come before those of templates, whose names may hold slashes."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from aenv_cli.runtime.build.tags import template_not_found
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.control.templates_views import Family
from aenv_cli.server.dispatch import about_template
from aenv_cli.server.views import Text, Wire

router = api_router("templates", dispatch=about_template("reference"))

Tags = Annotated[list[Text], Field(min_length=1)]


class Alias(Wire):
    template_id: str
    public: bool


class NewTags(Wire):
    target: Text
    tags: Tags


class OldTags(Wire):
    name: Text
    tags: Tags


class Tagged(Wire):
    build_id: str
    tags: list[str]


class Tag(Wire):
    tag: str
    build_id: str
    created_at: datetime


class TagCount(Wire):
    total: int


class TagExists(Wire):
    exists: bool
    normalized_tag: str


@router.get("/templates/aliases/{reference:path}")
async def find_alias(reference: str, node: NodeDep) -> Alias:
    """A name exists once a build of it is ready. A built-in one always does."""
    name, tag = node.tags.split(reference)
    family = Family.named(node, name)
    if not ((family.tags and not tag) or node.templates.knows(node.tags.target(reference))):
        raise template_not_found(reference)
    return Alias(template_id=family.main_build.template_id if family.tags else reference, public=False)


@router.post("/templates/tags", status_code=201)
async def assign_tags(body: NewTags, node: NodeDep) -> Tagged:
    snapshot = node.tags.assign(body.target, body.tags)
    return Tagged(build_id=node.tags.build_id_of(snapshot), tags=body.tags)


@router.delete("/templates/tags", status_code=204)
async def remove_tags(body: OldTags, node: NodeDep) -> None:
    """A template goes with its last tag. A snapshot stays, under its ID."""
    node.tags.remove(body.name, body.tags)


@router.get("/templates/{reference:path}/tags")
async def list_tags(reference: str, node: NodeDep) -> list[Tag]:
    return [
        Tag(tag=tag, build_id=node.tags.build_id_of(snapshot), created_at=snapshot.manifest.created)
        for tag, snapshot in Family.find(node, reference).tags.items()
    ]


@router.get("/templates/{reference:path}/tags/count")
async def count_tags(reference: str, node: NodeDep) -> TagCount:
    return TagCount(total=len(Family.find(node, reference).tags))


@router.get("/templates/{reference:path}/tags/exists")
async def has_tag(reference: str, tag: str, node: NodeDep) -> TagExists:
    """Tags keep their letter case."""
    return TagExists(exists=tag.strip() in Family.find(node, reference).tags, normalized_tag=tag.strip())
