"""The `aenv` command. Each verb has a file, which parses, calls the client and prints."""

from aenv_cli.imports import collector_paused

with collector_paused():
    from aenv_cli.commands.dispatch import main

__all__ = ["main"]
