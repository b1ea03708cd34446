from typing import Annotated

from typer import Argument

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import warn


def rollback(
    sandbox: options.SandboxArgument,
    snapshot: Annotated[str, Argument(metavar="SNAPSHOT", help="The snapshot or template to go back to.")],
) -> None:
    """Take a sandbox back to a snapshot, in place.

    Its files and running processes become the snapshot's, and what it did since is dropped. Its ID, name,
    labels and ports stay.

    $ aenv snapshot web --name before
    $ aenv rollback web before
    """
    with Client() as client:
        warn(client.sandbox(sandbox).rollback(snapshot).warnings)
