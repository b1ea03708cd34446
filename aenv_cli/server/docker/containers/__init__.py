"""The routes about containers."""

from aenv_cli.server.context import Router
from aenv_cli.server.docker.containers import creation, files, lifecycle, listing, stats, top

routers: list[Router] = [
    creation.router,
    lifecycle.router,
    listing.router,
    files.router,
    top.router,
    stats.router,
]
