from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.client.volumes import Volume
from aenv_cli.commands import options
from aenv_cli.commands.output import age, for_each, print_json, say, size, span, table, wants_json
from aenv_cli.commands.progress import showing_progress


class Mode(StrEnum):
    exclusive = "exclusive"
    ro = "ro"


class Kind(StrEnum):
    block = "block"
    folder = "folder"


NewName = Annotated[str, Argument(metavar="NAME", help="What the volume is to be called.")]
VolumeArgument = Annotated[str, Argument(metavar="VOLUME", help="A name or an ID.")]
ModeOption = Annotated[
    Mode, Option(metavar="exclusive|ro", help="Whether one sandbox may write to it, or all only read it.")
]
Size = Annotated[
    int,
    Option(
        "--size-mb",
        "--size",
        metavar="SIZE",
        parser=options.mebibytes,
        help="In MiB or as 100G. Without it, its source's size or 64G.",
    ),
]
Eager = Annotated[bool, Option("--eager", help="Download it now, and read nothing on demand.")]
Filter = Annotated[list[str] | None, options.label_filter_option("volumes")]


def create(
    name: NewName,
    mode: ModeOption = Mode.exclusive,
    size_mb: Size = 0,
    image: Annotated[
        str, Option("--image", metavar="IMAGE", help="Fill it with the files of an image or a snapshot.")
    ] = "",
    from_volume: Annotated[str, Option(metavar="VOLUME", help="Make it a copy, which copies no data.")] = "",
    from_folder: Annotated[
        Path | None, Option(metavar="LOCAL", help="Fill it with the files of a local folder.")
    ] = None,
    eager: Eager = False,
    kind: Annotated[
        Kind, Option(metavar="block|folder", help="A folder is shared live by all who mount it.")
    ] = Kind.block,
    label: options.Labels = None,
) -> None:
    """Make a volume, and print its ID.

    A block volume is a disk that outlives sandboxes. One sandbox writes to it, or many read it. A fork gets
    a copy of it, and a snapshot holds it. It takes only the room of what has been written.

    $ aenv volume create workspace
    $ aenv volume create models --mode ro --image registry.example.com/team/models
    $ aenv volume create dataset --mode ro --from-folder ./data
    $ aenv volume create job-42 --from-volume dataset
    """
    with Client() as client, showing_progress() as progress:
        volume = client.volumes.create(
            name,
            kind=kind.value,
            mode=mode.value,
            size_mb=size_mb,
            image=image,
            from_volume=from_volume,
            from_folder=from_folder,
            eager=eager,
            labels=options.labels_of(label),
            progress=progress,
        )
    print(volume.id)


def _row(volume: Volume) -> list[object]:
    users = volume.sandboxes
    used = users[0][:12] if len(users) == 1 else f"{len(users)} sandboxes" if users else ""
    expiry = f"expires in {span(volume.expires_at)}" if volume.expires_at else ""
    room = size(volume.size_mb << 20) if volume.size_mb else ""
    source = volume.raw.get("source", "")
    return [
        volume.id,
        volume.name,
        volume.mode or volume.kind,
        room,
        age(volume.created_at),
        source,
        used or expiry,
    ]


def ls(label: Filter = None, quiet: options.Quiet = False, output: options.Output = None) -> None:
    """List the volumes.

    The copies that forks got are among them, until they expire or `aenv volume prune` removes them.

    $ aenv volume ls
    """
    with Client() as client:
        volumes = client.volumes.list(labels=options.label_filter(label))
    if quiet:
        for volume in volumes:
            print(volume.id)
    elif wants_json(output):
        print_json([volume.raw for volume in volumes])
    else:
        print(table(["ID", "NAME", "MODE", "SIZE", "CREATED", "FROM", "USED BY"], map(_row, volumes)))


def inspect(volume: VolumeArgument) -> None:
    """Show a volume, and the sandboxes that mount it, as JSON.

    $ aenv volume inspect workspace
    """
    with Client() as client:
        print_json(client.volumes.get(volume).raw)


def rm(volumes: Annotated[list[str], Argument(metavar="VOLUME...", help="Names or IDs.")]) -> int:
    """Remove volumes that no sandbox mounts.

    Their copies, and the snapshots that hold them, stay whole.

    $ aenv volume rm workspace
    """
    with Client() as client:
        return for_each(volumes, client.volumes.remove)


def prune(
    every: Annotated[
        bool, Option("--all", "-a", help="Also remove the volumes that users have made.")
    ] = False,
    label: Filter = None,
) -> None:
    """Remove the copies made for forks that no sandbox mounts.

    It prints their names. Without this they expire after the setting volume_copy_hours.

    $ aenv volume prune
    $ aenv volume prune --all -l run=7
    """
    with Client() as client:
        for name in client.volumes.prune(every=every, labels=options.label_filter(label)):
            print(name)


def push(
    volume: VolumeArgument, destination: Annotated[str, Argument(metavar="DEST", help="Where it goes.")]
) -> None:
    """Copy a block volume to a store or a registry.

    DEST is as for `aenv push`. Only the layers that it lacks are sent. A sandbox that writes to the volume
    flushes it first, and goes on.

    $ aenv volume push dataset s3://bucket/volumes/dataset
    """
    with Client() as client, showing_progress() as progress:
        sent = client.volumes.push(volume, destination, progress=progress)
    total = sent.layers_uploaded + sent.layers_skipped
    say(f"Pushed {destination}: sent {sent.layers_uploaded} of {total} layers, {size(sent.bytes_uploaded)}.")


def pull(
    source: Annotated[str, Argument(metavar="SOURCE", help="Where a volume was pushed to.")],
    name: Annotated[str, Argument(metavar="[NAME]", help="Without it, the last part of SOURCE.")] = "",
    mode: ModeOption = Mode.exclusive,
    eager: Eager = False,
    label: options.Labels = None,
) -> None:
    """Make a volume of one that was pushed, and print its ID.

    Its blocks are fetched when a sandbox first reads them, and then stay in the node's cache.

    $ aenv volume pull s3://bucket/volumes/dataset --mode ro
    """
    last_part = source.rstrip("/").rpartition("/")[2].partition("@")[0].partition(":")[0]
    create(name or last_part, mode, image=source, eager=eager, label=label)
