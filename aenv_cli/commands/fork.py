from typing import Annotated

from typer import Option

from aenv_cli.client import Client, ForkFailed
from aenv_cli.commands import options
from aenv_cli.commands.output import complain


def fork(
    sandbox: options.SandboxArgument,
    count: Annotated[int, Option("--count", "-n", metavar="N", min=1, help="How many copies.")] = 1,
    timeout: Annotated[
        int | None, Option(metavar="SECONDS", min=0, help="The copies' timeout, if not the parent's.")
    ] = None,
) -> int:
    """Start copies of a sandbox, and print their IDs.

    Each has the parent's files, processes and labels, and the parent goes on. Copies share no writes,
    random numbers, tokens or host ports.

    $ aenv fork web -n 8
    """
    status = 0
    with Client() as client:
        try:
            children = client.sandbox(sandbox).fork(count, timeout=timeout, partial=True)
        except ForkFailed as failure:
            complain(failure)
            children, status = failure.started, 1
    for child in children:
        print(child.id)
    return status
