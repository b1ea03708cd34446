from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.terminal import STDERR, run_attached, write_all
from aenv_cli.errors import NotFound


def _chosen(client: Client, text: str) -> dict[str, str]:
    """Map each sandbox's label in the output to its reference. No name holds a comma, a space or an `=`."""
    if "=" not in text:
        return {word: word for word in text.replace(",", " ").split() or [text]}
    found = client.sandboxes(labels=options.label_filter(text.split(",")))
    if not found:
        raise NotFound(f"no sandbox has the label {text}", hint="`aenv ls` shows the labels")
    return {info.name or info.id: info.id for info in reversed(found)}


def execute(
    sandbox: Annotated[
        str, Argument(metavar="SANDBOX", help="One sandbox, several with commas, or a label as KEY=VALUE.")
    ],
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="The program and its arguments.")],
    interactive: options.Interactive = False,
    tty: options.Tty = False,
    detach: Annotated[bool, Option("--detach", "-d", help="Leave it running, and drop its output.")] = False,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    workdir: options.Workdir = "",
    user: options.User = "",
    timeout: Annotated[float, Option(metavar="SECONDS", min=0, help="Kill it after this long.")] = 0,
) -> int:
    """Run a command in a sandbox, or in several at once.

    The image's ENV, WORKDIR and USER apply, and a paused sandbox is resumed first. The exit status is the
    command's, 126 or 127 where it cannot run, and 125 where aenv itself failed. With several sandboxes each
    line of output is labelled, and the highest status wins.

    $ aenv exec web ls -la /
    $ aenv exec -it -u root web top
    $ tar c src | aenv exec -i web tar x -C /app
    $ aenv exec "$(aenv fork web -n 8)" -- pytest -q
    $ aenv exec task=42 -- git status --short
    """
    variables, limit = options.variables(env, env_file), timeout or None
    if detach and (interactive or tty):
        raise BadParameter("--detach rules out -i and -t")
    with Client() as client:
        chosen = _chosen(client, sandbox)
        if len(chosen) > 1 or "=" in sandbox:
            if tty:
                raise BadParameter("-t takes one sandbox only")
            from aenv_cli.commands.parallel import run_everywhere

            return run_everywhere(
                chosen,
                lambda reference: client.sandbox(reference).spawn(
                    command,
                    env=variables,
                    cwd=workdir,
                    user=user,
                    stdin=interactive,
                    timeout=limit,
                    detach=detach,
                ),
                stdin=interactive,
            )
        target = client.sandbox(*chosen.values())
        if detach:
            end = target.spawn(
                command, env=variables, cwd=workdir, user=user, timeout=limit, detach=True
            ).wait()
            write_all(STDERR, end.stderr)
            return end.exit_code
        return run_attached(
            target,
            command,
            env=variables,
            cwd=workdir,
            user=user,
            stdin=interactive,
            terminal=tty,
            timeout=limit,
        )
