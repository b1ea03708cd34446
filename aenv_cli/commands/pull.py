from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.commands import options
from aenv_cli.commands.output import say
from aenv_cli.commands.progress import showing_progress


def pull(
    source: Annotated[str, Argument(metavar="SOURCE", help="An image, or a pushed snapshot.")],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The name; by default SOURCE's last part.")
    ] = "",
    cpu: options.Cpus = 0,
    mem: options.Memory = 0,
    disk_size: options.DiskSize = 0,
    init: options.Init = "",
    start_cmd: Annotated[str, Option(metavar="COMMAND", help="Leave this running in the template.")] = "",
    ready_cmd: Annotated[str, Option(metavar="COMMAND", help="Wait until this exits with 0.")] = "",
    probe: Annotated[
        int,
        Option(metavar="PORT", min=0, max=65535, show_default=False, help="Wait until this port is open."),
    ] = 0,
    timeout: Annotated[
        int, Option(metavar="SECONDS", min=1, help="How long to wait until it is ready.")
    ] = 600,
    eager: Annotated[bool, Option("--eager", help="Download everything now, not as it is read.")] = False,
) -> None:
    """Make a template of an image, or fetch a pushed snapshot.

    SOURCE is a registry reference, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE,
    s3://BUCKET/PREFIX/NAME or file:///DIR/NAME. An image is booted once and saved, so that every start is
    a restore. The ID is printed.

    $ aenv pull ubuntu:22.04 --name ubuntu
    $ aenv pull nginx --start-cmd nginx --probe 80
    $ aenv pull s3://bucket/snaps/s1
    """
    with Client() as client, showing_progress() as progress:
        template = client.pull(
            source,
            name=name,
            cpus=cpu,
            memory_mb=mem,
            disk_mb=disk_size,
            init=init,
            start_cmd=start_cmd,
            ready_cmd=ready_cmd,
            probe=probe,
            timeout=timeout,
            eager=eager,
            progress=progress,
        )
    say(f"Pulled {source}: `aenv start {name or template.names[-1]}` starts it.")
    print(template.id)
