"""E2B's control plane, in both of its generations, and AgentENV's additions to it."""

from aenv_cli.server.control import (
    creation,
    extension,
    lifecycle,
    listing,
    nodes,
    record,
    secrets,
    snapshots,
    tag_assignments,
    tags,
    teams,
    telemetry,
    templates,
    templates_builds,
    unsupported,
    volume_content,
    volumes,
)

routers = [
    module.router
    for module in (
        creation,
        telemetry,
        listing,
        record,
        lifecycle,
        extension,
        snapshots,
        templates_builds,
        tags,
        tag_assignments,
        templates,
        nodes,
        teams,
        secrets,
        volumes,
        volume_content,
        unsupported,
    )
]

__all__ = ["routers"]
