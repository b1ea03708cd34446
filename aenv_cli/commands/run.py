import signal
from typing import Annotated, NoReturn

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client, Main
from aenv_cli.commands import options
from aenv_cli.commands.dispatch import Terminated
from aenv_cli.commands.output import complain
from aenv_cli.commands.progress import showing_progress
from aenv_cli.commands.start import (
    Aliases,
    Allow,
    Deny,
    Headers,
    NetworkOption,
    Publish,
    announce,
    has_internet,
    headers_of,
    ports_of,
    private_networks,
)
from aenv_cli.commands.terminal import attach, handling, terminal_env, terminal_size
from aenv_cli.errors import InvalidInput

# The timeout waits for an attached command, so it only removes the sandbox of a `run` that was killed.
_ORPHAN_SECONDS = 60
_STATUSES = {"not_executable": 126, "command_not_found": 127}


def _unwind(number: int, _: object) -> NoReturn:
    raise Terminated(number)


def run(
    target: Annotated[str, Argument(metavar="TARGET", help="A template, a snapshot or an image.")],
    command: Annotated[
        list[str] | None, Argument(metavar="[COMMAND...]", help="The program and its arguments.")
    ] = None,
    detach: Annotated[
        bool, Option("--detach", "-d", help="Make it the sandbox's main process, and print the ID.")
    ] = False,
    interactive: options.Interactive = False,
    tty: options.Tty = False,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    workdir: options.Workdir = "",
    user: options.User = "",
    name: options.Name = "",
    label: options.Labels = None,
    platform: options.Platform = "",
    cpu: options.Cpus = 0,
    mem: options.Memory = 0,
    disk_size: options.DiskSize = 0,
    remove: Annotated[
        bool, Option("--rm", help="With -d, remove the sandbox when the command ends.")
    ] = False,
    timeout: Annotated[
        int, Option(metavar="SECONDS", min=0, help="With -d, pause it after this long; 0 is never.")
    ] = 0,
    publish: Publish = None,
    volume: options.Volumes = None,
    network: NetworkOption = None,
    alias: Aliases = None,
    allow: Allow = None,
    deny: Deny = None,
    header: Headers = None,
) -> int:
    """Start a sandbox, run one command in it, and remove it.

    Without COMMAND, the image's entrypoint and command run. The exit status is
    the command's, 126 or 127 where it cannot run, and 125 where aenv itself failed.

    With -d the command runs in the background. When it ends the sandbox stops, and keeps its disk and its
    logs. See `aenv logs`, `aenv wait` and `aenv stop`.

    $ aenv run tiny -- uname -a
    $ aenv run --platform linux/arm64 tiny -- uname -m
    $ aenv run -d --name web -p 8080:80 nginx
    $ aenv run -i --network none python:3.12 python - < script.py
    """
    if timeout and not detach:
        raise BadParameter("--timeout needs --detach")
    main = Main(command, cwd=workdir, user=user, stdin=interactive, terminal=tty, auto_remove=remove)
    with Client() as client, handling((signal.SIGTERM, signal.SIGHUP), _unwind):
        try:
            with showing_progress() as progress:
                sandbox = client.start(
                    target,
                    name=name,
                    timeout=timeout if detach else _ORPHAN_SECONDS,
                    on_timeout="pause" if detach else "kill",
                    env=options.variables(env, env_file),
                    labels=options.labels_of(label),
                    platform=platform,
                    cpus=cpu,
                    memory_mb=mem,
                    disk_mb=disk_size,
                    ports=ports_of(publish),
                    volumes=volume or (),
                    internet=has_internet(network, allow, deny),
                    network=private_networks(network),
                    aliases=alias or (),
                    allow=allow or (),
                    deny=deny or (),
                    headers=headers_of(header),
                    main=main if detach else None,
                    progress=progress,
                )
        except InvalidInput as error:
            if error.cause not in _STATUSES:
                raise
            complain(error)
            return _STATUSES[error.cause]
        if detach:
            announce(sandbox)
            print(sandbox.id)
            return 0
        with sandbox:
            announce(sandbox)
            variables, size = (terminal_env(), terminal_size()) if tty else ({}, None)
            process = sandbox.spawn(
                command or None, env=variables, cwd=workdir, user=user, stdin=interactive, terminal=size
            )
            return attach(process, stdin=interactive, terminal=tty)
