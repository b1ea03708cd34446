"""Which platform a name stands for.

A name belongs to one snapshot, which is for one architecture. An image's reference and a built-in template's
name stand for a source, which has a form for each.
"""

from aenv_cli.architectures import Architecture
from aenv_cli.errors import Incompatible
from aenv_cli.registry.reference import as_image
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates.builtin import BUILTINS


def variant_name(name: str, architecture: Architecture) -> str:
    """Name a template so that it does not take the name of the one for the node's own platform."""
    return f"{name}-{architecture}"


def names_its_source(target: str, found: Snapshot, *, is_explicit: bool) -> bool:
    """Whether to pass over a template of the wrong architecture, and go to where it came from.

    Unless a platform is given, an image's reference stays with what was last pulled under it, as in Docker.
    """
    if target in BUILTINS:
        return found.source == target
    image = as_image(target)
    return is_explicit and image is not None and image == as_image(found.source)


def check_platform(snapshot: Snapshot, wanted: Architecture | None) -> None:
    manifest = snapshot.manifest
    if wanted in (None, manifest.architecture):
        return
    assert wanted
    hint = f"give --platform {manifest.architecture.platform}"
    if snapshot.kind != "template":
        raise Incompatible(
            f"cannot restore {snapshot.label} as {wanted.platform}: "
            f"it was saved on {manifest.architecture.platform}, and runs only as that",
            hint=hint,
        )
    if as_image(snapshot.source):
        hint += f", or run `aenv pull --platform {wanted.platform} {snapshot.source}` first"
    raise Incompatible(
        f"template {snapshot.label} is for {manifest.architecture.platform}, not {wanted.platform}", hint=hint
    )


def with_warning(snapshot: Snapshot, default: Architecture) -> Snapshot:
    """For one that was named without a platform. Nobody expects a snapshot to change its architecture."""
    architecture = snapshot.manifest.architecture
    if snapshot.kind != "template" or architecture == default:
        return snapshot
    warning = (
        f"template {snapshot.label} is for {architecture.platform}, not this node's {default.platform}, "
        "and no platform was asked for"
    )
    return snapshot.model_copy(update={"warnings": (*snapshot.warnings, warning)})
