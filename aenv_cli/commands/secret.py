import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.asking import ask
from aenv_cli.commands.output import age, for_each, print_json, table, wants_json
from aenv_cli.errors import Conflict, InvalidInput
from aenv_cli.files import decode_text, read_text


def _value(file: Path | None, variable: str) -> str:
    if file and variable:
        raise BadParameter("give --from-file or --from-env, not both")
    if variable:
        if variable not in os.environ:
            raise InvalidInput("--from-env names no variable", hint="export it, and give its name without $")
        return os.environ[variable]
    if not file and sys.stdin.isatty():
        return ask("Value", secret=True)
    return (read_text(file) if file else decode_text(sys.stdin.buffer.read(), "standard input")).rstrip("\n")


def create(
    name: Annotated[str, Argument(metavar="NAME", help="Letters, digits and _ . -, in any case.")],
    from_file: Annotated[
        Path | None, Option("--from-file", metavar="FILE", help="Read the value from this file.")
    ] = None,
    from_env: Annotated[
        str, Option("--from-env", metavar="VARIABLE", help="Take the value of this variable of yours.")
    ] = "",
    replace: Annotated[bool, Option("--replace", help="If it exists, give it the new value.")] = False,
) -> None:
    """Store a secret, and print the placeholder that stands for it in `aenv start --header`.

    The value is asked for, or read from standard input without its last line ends. It is never shown again,
    and enters no guest: the node adds it to requests on their way out.

    $ aenv secret create github --from-env GITHUB_TOKEN
    $ aenv secret create github --replace < token.txt
    """
    value = _value(from_file, from_env)
    with Client() as client:
        try:
            secret = client.secrets.create(name, value)
        except Conflict:
            if not replace:
                raise
            secret = client.secrets.update(name, value)
    print(secret.placeholder)


def ls(quiet: options.Quiet = False, output: options.Output = None) -> None:
    """List the secrets, without their values.

    $ aenv secret ls
    """
    with Client() as client:
        secrets = client.secrets.list()
    if quiet:
        for secret in secrets:
            print(secret.id)
    elif wants_json(output):
        print_json(
            [
                {field: getattr(one, field) for field in ("id", "name", "placeholder", "version")}
                | {"createdAt": one.created_at.isoformat(), "updatedAt": one.updated_at.isoformat()}
                for one in secrets
            ]
        )
    else:
        rows = ([one.name, one.placeholder, one.version, age(one.updated_at)] for one in secrets)
        print(table(["NAME", "PLACEHOLDER", "VERSION", "UPDATED"], rows))


def rm(secrets: Annotated[list[str], Argument(metavar="SECRET...", help="Names or IDs.")]) -> int:
    """Remove secrets.

    From then on the requests that need one fail, also those of running sandboxes.

    $ aenv secret rm github
    """
    with Client() as client:
        return for_each(secrets, client.secrets.remove)
