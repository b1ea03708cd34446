from collections.abc import Callable
from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.client.projects import ProjectInfo
from aenv_cli.commands import options
from aenv_cli.commands.output import Format, for_each, print_json, size, table, wants_json

_GRANTS = "aws, logins, private-addresses or host-ports"


def _row(project: ProjectInfo) -> list[object]:
    def use(what: str, spell: Callable[[int], str]) -> str:
        quota = project.quota[what]
        return spell(project.used[what]) + ("" if quota is None else f" of {spell(quota)}")

    sizes = (use(what, lambda mebibytes: size(mebibytes << 20)) for what in ("memory_mb", "disk_mb"))
    return [project.name, use("sandboxes", str), *sizes, ",".join(project.grants)]


def _print(projects: list[ProjectInfo], output: Format | None) -> None:
    if wants_json(output):
        print_json([project._asdict() for project in projects])
    else:
        print(table(["NAME", "RUNNING", "MEMORY", "DISK", "GRANTS"], map(_row, projects)))


def ls(quiet: options.Quiet = False, output: options.Output = None) -> None:
    """List the projects, with what they use of their quotas.

    With a project's key it shows that project.

    $ aenv project ls
    """
    with Client() as client:
        projects = client.projects.list()
    if quiet:
        for project in projects:
            print(project.name)
    else:
        _print(projects, output)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise BadParameter(f"{text!r} is neither a number nor none")
    return int(text)


def set_(
    project: Annotated[str, Argument(metavar="PROJECT", help="It is made if it is new.")],
    sandboxes: Annotated[str, Option(metavar="N|none", help="How many may run at once.")] = "",
    memory: Annotated[str, Option(metavar="SIZE|none", help="Their RAM together, in MiB or as 64G.")] = "",
    disk: Annotated[str, Option(metavar="SIZE|none", help="All that it stores, in MiB or as 1T.")] = "",
    grant: Annotated[list[str] | None, Option("--grant", metavar="GRANT", help=f"Allow {_GRANTS}.")] = None,
    revoke: Annotated[
        list[str] | None, Option("--revoke", metavar="GRANT", help="Take a grant back.")
    ] = None,
    output: options.Output = None,
) -> None:
    """Set a project's quotas and grants.

    What is left out stays as it is, and none lifts a quota. A lower quota stops nothing that runs.

    $ aenv project set vision --sandboxes 200 --memory 400G --disk 2T
    $ aenv project set vision --grant logins
    """
    given = (
        ("sandboxes", sandboxes, _count),
        ("memory_mb", memory, options.mebibytes),
        ("disk_mb", disk, options.mebibytes),
    )
    quota = {what: None if text.lower() == "none" else read(text) for what, text, read in given if text}
    with Client() as client:
        _print([client.projects.set(project, quota=quota, grant=grant or (), revoke=revoke or ())], output)


def rm(projects: Annotated[list[str], Argument(metavar="PROJECT...", help="Their names.")]) -> int:
    """Remove projects that have no keys and nothing else left.

    $ aenv project rm vision
    """
    with Client() as client:
        return for_each(projects, client.projects.remove)


def share(
    templates: Annotated[list[str] | None, Argument(metavar="[TEMPLATE...]", help="Their names.")] = None,
) -> int:
    """Let every project use templates.

    A name is shared with all its tags, and stays so when you build it anew. Without one, the shared names
    are listed.

    $ aenv template share python
    """
    with Client() as client:
        for name in () if templates else client.projects.shared():
            print(name)
        return for_each(templates or (), client.projects.share)


def unshare(templates: Annotated[list[str], Argument(metavar="TEMPLATE...", help="Their names.")]) -> int:
    """Stop sharing templates.

    Sandboxes and snapshots that came from one are not affected.

    $ aenv template unshare python
    """
    with Client() as client:
        return for_each(templates, client.projects.unshare)
