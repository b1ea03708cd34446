"""E2B's ways to name a template: a name or an ID, and after a colon a tag or a build's ID."""

import uuid

from aenv_cli.errors import NotFound
from aenv_cli.registry.access import Access
from aenv_cli.runtime.build.names import DEFAULT_TAG, split_tag, tagged
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Snapshot


def catalog_name(reference: str) -> str:
    """The catalog keeps a template's default tag under the bare name."""
    return reference.removesuffix(f":{DEFAULT_TAG}")


def name_and_tag(node: Node, reference: str) -> tuple[str, str]:
    """Split a reference, with a built template's ID turned into its name."""
    name, tag = split_tag(reference)
    build = node.catalog.builds.latest(name)
    return build.name if build else name, tag


def tags_of(node: Node, name: str) -> dict[str, Snapshot]:
    """Return what each tag of a name stands for. A snapshot's ID has the default tag only."""
    table = node.catalog.snapshots
    exact = table.named(name) or table.get(name)
    found = {DEFAULT_TAG: exact} if exact and exact.kind in ("template", "snapshot") else {}
    for full_name in table.names_under(f"{name}:"):
        before, tag = split_tag(full_name)
        if before == name and (snapshot := table.named(full_name)):
            found[tag] = snapshot
    return found


def build_id_of(node: Node, snapshot: Snapshot) -> str:
    """What was pulled or taken has no build, and clients need a UUID."""
    build = node.catalog.builds.that_made(snapshot.id)
    return build.id if build else str(uuid.uuid5(uuid.NAMESPACE_OID, snapshot.id))


def template_id_of(node: Node, snapshot: Snapshot) -> str:
    """A built template keeps its ID from build to build. Any other goes by its snapshot's."""
    build = node.catalog.builds.that_made(snapshot.id)
    return build.template_id if build else snapshot.id


def local_reference(node: Node, reference: str) -> str:
    """Return the catalog's name or ID for a reference. One that names nothing here may be an image."""
    name, tag = name_and_tag(node, reference)
    if node.templates.knows(wanted := tagged(name, tag)):
        return wanted
    if (
        (build := node.catalog.builds.get(tag))
        and build.name == name
        and node.templates.knows(build.snapshot_id)
    ):
        return build.snapshot_id
    for snapshot in tags_of(node, name).values():
        if build_id_of(node, snapshot) == tag:
            return snapshot.id
    if node.catalog.builds.latest(name):  # It was built here, so no registry is asked for it.
        raise NotFound(
            f"tag '{tag or DEFAULT_TAG}' does not exist for template '{name}'",
            hint=f"`aenv template watch {name}` shows its last build",
        )
    return wanted


async def resolve_template(node: Node, reference: str, access: Access, *, is_image: bool = False) -> Snapshot:
    """A bare word is never taken for an image, so that a mistyped name does not run a stranger's code."""
    name = catalog_name(reference) if is_image else local_reference(node, reference or "base")
    return await node.templates.resolve(name, access, pull=is_image or any(mark in name for mark in "/:@"))
