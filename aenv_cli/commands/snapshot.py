from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client, Snapshot, StoredSnapshot
from aenv_cli.commands import options, selection
from aenv_cli.commands.output import Format, age, for_each, print_json, size, span, table, wants_json, warn
from aenv_cli.errors import NotFound


def create(
    sandbox: options.SandboxOrLabel,
    name: options.Name = "",
    label: options.Labels = None,
    expires_in: Annotated[
        int, Option(metavar="SECONDS", min=0, help="Remove it after this long; 0 is never.")
    ] = 0,
    sync: options.Sync = False,
) -> int:
    """Save a sandbox's files and processes, and print the snapshot's ID.

    The sandbox goes on, and the snapshot inherits its labels. The word `create` may be left out, and `snap`
    is short for `snapshot`.

    $ aenv snapshot web --name deps-installed
    $ aenv start deps-installed
    $ aenv snapshot exp=7 -l step=3 --expires-in 86400
    """
    labels = options.labels_of(label)
    with Client() as client:

        def save(one: str) -> None:
            print(client.sandbox(one).snapshot(name, sync=sync, labels=labels, expires_in=expires_in).id)

        return for_each(
            [selection.only(client, sandbox)] if name else selection.chosen(client, [sandbox]), save
        )


def print_snapshots(found: list[Snapshot], quiet: bool, output: Format | None, origin: str) -> None:
    headings = ["ID", "NAME", origin, "MACHINE", "ADDED", "CREATED"]
    if any(one.labels or one.expires_at for one in found):
        headings += ["EXPIRES", "LABELS"]
    has_arm = any(one.platform != "linux/amd64" for one in found)

    def row(one: Snapshot) -> list[object]:
        source = (
            one.image
            if origin == "IMAGE"
            else one.sandbox_id or (one.members and f"network of {one.members}") or ""
        )
        shape = f"{one.cpus} CPU, {size(one.memory_mb << 20)}"
        shape += f", {one.platform}" if has_arm else ""
        cells: list[object] = [
            one.id,
            ",".join(one.names),
            source,
            shape,
            size(one.size),
            age(one.created_at),
        ]
        expiry = f"in {span(one.expires_at)}" if one.expires_at else ""
        return [*cells, expiry, options.label_text(one.labels)][: len(headings)]

    if quiet:
        for one in found:
            print(one.id)
    elif wants_json(output):
        print_json([one.raw for one in found])
    else:
        print(table(headings, map(row, found)))


def _print_stored(found: list[StoredSnapshot], quiet: bool, output: Format | None) -> None:
    def row(one: StoredSnapshot) -> list[object]:
        return [
            one.url,
            one.id,
            one.image,
            size(one.size),
            age(one.pushed_at),
            options.label_text(one.labels),
        ]

    warn(one.error for one in found if one.error)
    if quiet:
        for one in found:
            print(one.url)
    elif wants_json(output):
        print_json([one.raw for one in found])
    else:
        print(table(["URL", "ID", "IMAGE", "SIZE", "PUSHED", "LABELS"], map(row, found)))


def ls(
    store: Annotated[str, Argument(metavar="[STORE]", help="s3://BUCKET/PREFIX or file:///DIR.")] = "",
    sandbox: Annotated[
        str, Option("--sandbox-id", "--sandbox", metavar="SANDBOX", help="Only those taken of this sandbox.")
    ] = "",
    label: Annotated[list[str] | None, options.label_filter_option("snapshots")] = None,
    quiet: options.Quiet = False,
    output: options.Output = None,
) -> None:
    """List the snapshots here or in a store, newest first.

    ADDED is what a snapshot stores beyond its parent. In a store, SIZE is that of all its compressed layers,
    shared or not, and --quiet prints URLs.

    $ aenv snapshot ls --sandbox web
    $ aenv snapshot ls s3://bucket/snaps -l exp=7
    """
    labels = options.label_filter(label)
    if store and sandbox:
        raise BadParameter("a store does not know which sandbox a snapshot was taken of")
    with Client() as client:
        if store:
            _print_stored(client.stored_snapshots(store, labels=labels), quiet, output)
            return
        found = client.snapshots("snapshot", labels=labels)
        if sandbox:
            prefixes = tuple(_id_or_prefix(client, one) for one in selection.chosen(client, [sandbox]))
            found = [one for one in found if one.sandbox_id.startswith(prefixes)]
    print_snapshots(found, quiet, output, "SANDBOX")


def _id_or_prefix(client: Client, sandbox: str) -> str:
    try:
        return client.sandbox(sandbox).id
    except NotFound:  # Snapshots outlive their sandbox.
        return sandbox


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
