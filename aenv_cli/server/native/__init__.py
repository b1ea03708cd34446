"""The routes of our own, under /aenv/v1, which the command line and the Python API use."""

from aenv_cli.server.native import commands, node, sandboxes, snapshots

routers = [module.router for module in (commands, sandboxes, snapshots, node)]

__all__ = ["routers"]
