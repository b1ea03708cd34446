"""The routes of our own, under /aenv/v1, which the command line and the Python API use."""

from aenv_cli.server.native import (
    builds,
    cluster,
    commands,
    egress,
    events,
    extension,
    files,
    fsck,
    grading,
    history,
    insight,
    main_processes,
    networks,
    node,
    projects,
    sandboxes,
    sessions,
    snapshots,
    space,
    volumes,
)

routers = [
    *(module.router for module in (commands, sessions, sandboxes, main_processes, files)),
    *(module.router for module in (insight, history, events, grading, networks, egress, extension)),
    *(module.router for module in (snapshots, volumes, builds, space, fsck, node, cluster)),
    projects.router,
    sandboxes.router_while_draining,
]

__all__ = ["routers"]
