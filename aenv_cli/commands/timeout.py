from typing import Annotated

from typer import Argument

from aenv_cli.client import Client
from aenv_cli.commands import options


def timeout(
    sandbox: options.SandboxArgument,
    seconds: Annotated[int, Argument(metavar="SECONDS", min=0, help="Counted from now; 0 is never.")],
) -> None:
    """Set when a running sandbox times out.

    $ aenv timeout web 600
    """
    with Client() as client:
        client.sandbox(sandbox).set_timeout(seconds)
