from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client, Snapshot
from aenv_cli.commands import options
from aenv_cli.commands.output import Format, age, for_each, print_json, size, table, wants_json
from aenv_cli.errors import NotFound


def create(sandbox: options.SandboxArgument, name: options.Name = "", sync: options.Sync = False) -> None:
    """Save a sandbox's files and processes, and print the snapshot's ID.

    The sandbox goes on. The word `create` may be left out, and `snap` is short for `snapshot`.

    $ aenv snapshot web --name deps-installed
    $ aenv start deps-installed
    """
    with Client() as client:
        print(client.sandbox(sandbox).snapshot(name, sync=sync).id)


def print_snapshots(found: list[Snapshot], quiet: bool, output: Format | None, origin: str) -> None:
    def row(one: Snapshot) -> list[object]:
        source = one.image if origin == "IMAGE" else one.sandbox_id
        shape = f"{one.cpus} CPU, {size(one.memory_mb << 20)}"
        return [one.id, ",".join(one.names), source, shape, size(one.size), age(one.created_at)]

    if quiet:
        for one in found:
            print(one.id)
    elif wants_json(output):
        print_json([one.raw for one in found])
    else:
        print(table(["ID", "NAME", origin, "MACHINE", "ADDED", "CREATED"], map(row, found)))


def ls(
    sandbox: Annotated[
        str, Option("--sandbox-id", "--sandbox", metavar="SANDBOX", help="Only those taken of this sandbox.")
    ] = "",
    quiet: options.Quiet = False,
    output: options.Output = None,
) -> None:
    """List the snapshots, newest first.

    ADDED is what a snapshot stores beyond its parent.

    $ aenv snapshot ls --sandbox web
    """
    with Client() as client:
        found = client.snapshots("snapshot")
        if sandbox:
            try:
                prefix = client.sandbox(sandbox).id
            except NotFound:  # Snapshots outlive their sandbox.
                prefix = sandbox
            found = [one for one in found if one.sandbox_id.startswith(prefix)]
    print_snapshots(found, quiet, output, "SANDBOX")


def rm(
    snapshots: Annotated[list[str], Argument(metavar="SNAPSHOT...", help="Names, IDs or prefixes.")],
) -> int:
    """Remove snapshots.

    Sandboxes and later snapshots that came from one are not affected. With a URL it removes a pushed
    snapshot, whose layers `aenv gc --store` then frees.

    $ aenv snapshot rm deps-installed
    $ aenv snapshot rm s3://bucket/snaps/s1
    """
    with Client() as client:
        return for_each(snapshots, client.remove_snapshot)
