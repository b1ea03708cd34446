from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.client.builds import Boot
from aenv_cli.commands import options
from aenv_cli.commands.build import announce
from aenv_cli.commands.output import say
from aenv_cli.commands.progress import showing_progress


def pull(
    source: Annotated[str, Argument(metavar="SOURCE", help="An image, or a pushed snapshot.")],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The name; by default SOURCE's last part.")
    ] = "",
    platform: options.Platform = "",
    cpu: options.Cpus = 0,
    mem: options.Memory = 0,
    disk_size: options.DiskSize = 0,
    init: options.Init = "",
    start_cmd: options.StartCommand = "",
    ready_cmd: options.ReadyCommand = "",
    probe: options.Probe = 0,
    timeout: options.ReadyTimeout = 600,
    eager: Annotated[bool, Option("--eager", help="Download everything now, not as it is read.")] = False,
    detach: options.InBackground = False,
) -> None:
    """Make a template of an image, or fetch a pushed snapshot.

    SOURCE is a registry reference, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE,
    s3://BUCKET/PREFIX/NAME or file:///DIR/NAME. An image is booted once and saved, so that every start is
    a restore. The ID is printed.

    $ aenv pull ubuntu:22.04 --name ubuntu
    $ aenv pull nginx --start-cmd nginx --probe 80
    $ aenv pull --platform linux/arm64 python:3.12
    $ aenv pull s3://bucket/snaps/s1
    """
    boot = Boot(cpus=cpu, memory_mb=mem, disk_mb=disk_size, init=init, platform=platform)
    boot |= Boot(start_cmd=start_cmd, ready_cmd=ready_cmd, probe=probe, timeout=timeout)
    with Client() as client, showing_progress() as progress:
        if detach:
            announce(client.builds.start_pull(source, name=name, eager=eager, **boot))
            return
        template = client.pull(source, name=name, eager=eager, progress=progress, **boot)
    say(f"Pulled {source}: `aenv start {name or template.names[-1]}` starts it.")
    print(template.id)
