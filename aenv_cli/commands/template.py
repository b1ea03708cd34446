from typing import Annotated

from typer import Argument

from aenv_cli.client import Client
from aenv_cli.commands import options, snapshot


def ls(quiet: options.Quiet = False, output: options.Output = None) -> None:
    """List the templates, newest first.

    $ aenv images
    $ aenv template ls --output json
    """
    with Client() as client:
        snapshot.print_snapshots(client.snapshots("template"), quiet, output, "IMAGE")


def rm(
    templates: Annotated[list[str], Argument(metavar="TEMPLATE...", help="Names, IDs or prefixes.")],
) -> int:
    """Remove templates.

    Sandboxes and snapshots that came from one are not affected.

    $ aenv template rm ubuntu
    """
    return snapshot.rm(templates)
