from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.commands.asking import ask
from aenv_cli.commands.output import say

Registry = Annotated[str, Argument(metavar="[REGISTRY]", help="HOST[:PORT].")]


def login(
    registry: Registry = "docker.io",
    username: Annotated[str, Option("--username", "-u", metavar="NAME", help="Asked for if absent.")] = "",
    piped: Annotated[bool, Option("--password-stdin", help="Read the password from standard input.")] = False,
) -> None:
    """Sign in to a registry.

    The login is tried, then saved with mode 0600. On a server's own home it also serves the SDKs' pulls.
    Docker's config.json and credential helpers work without this.

    $ aenv login ghcr.io -u NAME
    $ echo "$TOKEN" | aenv login registry.example.com -u ci --password-stdin
    """
    if piped and not username:
        raise BadParameter("--password-stdin needs --username")
    username, password = username or ask("Username"), ask("Password", secret=True)
    with Client() as client:
        say(f"Signed in to {client.login(registry, username, password)}.")


def logout(registry: Registry = "docker.io") -> None:
    """Forget the login for a registry.

    $ aenv logout ghcr.io
    """
    with Client() as client:
        say(
            f"Signed out of {registry}." if client.logout(registry) else f"No login was saved for {registry}."
        )
