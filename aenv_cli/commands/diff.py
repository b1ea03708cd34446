import sys
from typing import Annotated

from typer import Argument

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import Format, print_json, printable, styled

_MARKS = {"added": ("A", "32"), "changed": ("C", "33"), "removed": ("D", "31")}


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A sandbox, a snapshot or a template.")],
    new: Annotated[str, Argument(metavar="[NEW]", help="Another of these.")] = "",
    output: options.TextOutput = Format.table,
) -> None:
    """List the files added (A), changed (C) and removed (D).

    With one argument, it is compared with the snapshot or template that it last came from. A paused sandbox
    is not woken, and a running one goes on.

    $ aenv diff web
    $ aenv diff before after --output json
    """
    with Client() as client:
        changes = client.diff(old, new) if new else client.diff("", old)
    if output is Format.json:
        print_json([change._asdict() for change in changes])
        return
    for path, kind in changes:
        print(styled(*_MARKS[kind], sys.stdout), printable(path))
