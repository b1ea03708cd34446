"""E2B's ways to name a template: an ID, or `[team/]name[:tag]`."""

from aenv_cli.registry.access import Access
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Snapshot

DEFAULT_TAG = "default"


def catalog_name(reference: str) -> str:
    """The catalog keeps a template's default tag under the bare name."""
    return reference.removesuffix(f":{DEFAULT_TAG}")


async def resolve_template(node: Node, reference: str, access: Access, *, is_image: bool = False) -> Snapshot:
    """A bare word is never taken for an image, so that a mistyped name does not run a stranger's code."""
    name = catalog_name(reference) or "base"
    return await node.templates.resolve(name, access, pull=is_image or any(mark in name for mark in "/:@"))
