from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import age, for_each, print_json, say, table, wants_json


def create(
    name: Annotated[str, Argument(metavar="NAME", help="What to call the key, such as its holder.")],
    project: Annotated[
        str, Option("--project", metavar="PROJECT", help="Its project, which is made if it is new.")
    ],
) -> None:
    """Make an API key for a project, and print it once.

    Its holder sees only that project's sandboxes, snapshots, templates, volumes, secrets and networks, and
    the templates that you share. The server keeps only a hash of it.

    $ aenv key create ci --project vision
    """
    with Client() as client:
        print(client.keys.create(name, project=project).key)
    say("The key is not shown again. It goes into `aenv auth`, AENV_API_KEY or E2B_API_KEY.")


def ls(quiet: options.Quiet = False, output: options.Output = None) -> None:
    """List the projects' keys.

    $ aenv key ls
    """
    with Client() as client:
        keys = client.keys.list()
    if quiet:
        for key in keys:
            print(key.id)
    elif wants_json(output):
        shown = ("id", "name", "project", "ending")
        print_json(
            [
                {**{field: getattr(key, field) for field in shown}, "createdAt": key.created_at.isoformat()}
                for key in keys
            ]
        )
    else:
        rows = ([key.project, key.name, f"e2b_…{key.ending}", age(key.created_at)] for key in keys)
        print(table(["PROJECT", "NAME", "KEY", "CREATED"], rows))


def rm(
    keys: Annotated[list[str], Argument(metavar="KEY...", help="Names, PROJECT~NAME, or IDs.")],
) -> int:
    """Remove keys.

    Their open requests are cut off. What the project has stays, and its sandboxes go on.

    $ aenv key rm ci
    """
    with Client() as client:
        return for_each(keys, client.keys.remove)
