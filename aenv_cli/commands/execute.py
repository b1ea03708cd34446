from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.terminal import run_attached


def execute(
    sandbox: options.SandboxArgument,
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="The program and its arguments.")],
    interactive: options.Interactive = False,
    tty: options.Tty = False,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    workdir: options.Workdir = "",
    user: options.User = "",
    timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Kill the command after this long.")
    ] = None,
) -> int:
    """Run a command in a sandbox.

    $ aenv exec web ls -la /
    """
    if not (argv := options.guest_command(command)):
        raise BadParameter("no command follows the --")
    variables = options.variables(env, env_file)
    with Client() as client:
        return run_attached(
            client.sandbox(sandbox),
            argv,
            env=variables,
            cwd=workdir,
            user=user,
            stdin=interactive,
            terminal=tty,
            timeout=timeout,
        )
