from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.client.builds import Build
from aenv_cli.commands import options
from aenv_cli.commands.output import say


def build(
    path: Annotated[
        Path, Argument(metavar="PATH", help="A Dockerfile, or the folder to copy from.")
    ] = Path(),
    names: Annotated[
        list[str] | None, Option("--name", "--tag", "-t", metavar="NAME[:TAG]", help="The template's name.")
    ] = None,
    file: Annotated[Path | None, Option("--file", "-f", metavar="FILE", help="The Dockerfile.")] = None,
    image: Annotated[str, Option("--image", metavar="IMAGE", help="Use this in place of FROM's image.")] = "",
    build_arg: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Set an ARG; a bare KEY passes your variable.")
    ] = None,
    target: Annotated[str, Option(metavar="STAGE", help="Build this stage, not the last.")] = "",
    no_cache: Annotated[bool, Option("--no-cache", help="Run every step again.")] = False,
    cpu: options.Cpus = 0,
    mem: options.Memory = 0,
    disk_size: options.DiskSize = 0,
    init: options.Init = "",
    start_cmd: options.StartCommand = "",
    ready_cmd: options.ReadyCommand = "",
    probe: options.Probe = 0,
    timeout: options.ReadyTimeout = 600,
    detach: options.InBackground = False,
) -> None:
    """Make a template of a Dockerfile.

    Each step runs in a sandbox and is cached. The log goes to standard error, and the ID is printed.

    $ aenv build ./Dockerfile --name my-app
    $ aenv build . -t my-app:v2 --build-arg VERSION=2 --target release
    """
    if not names:
        raise BadParameter("the template needs a name: give --name NAME")
    # As in Docker, the bare name stands for the tag `latest`.
    names = [*names, *(name.removesuffix(":latest") for name in names)]
    with Client() as client:
        started = client.builds.start(
            path,
            names,
            dockerfile=file,
            arguments=options.variables(build_arg, None),
            target=target,
            image=image,
            no_cache=no_cache,
            cpus=cpu,
            memory_mb=mem,
            disk_mb=disk_size,
            init=init,
            start_cmd=start_cmd,
            ready_cmd=ready_cmd,
            probe=probe,
            timeout=timeout,
        )
        if detach:
            announce(started)
            return
        try:
            template = client.builds.wait(started, on_line=_show)
        except KeyboardInterrupt:
            client.builds.cancel(started)
            raise
    say(f"Built {started.name}: `aenv start {started.name}` starts it.")
    print(template.id)


def watch(
    template: Annotated[
        str, Argument(metavar="TEMPLATE", help="A name, or the ID of a template or a build.")
    ],
) -> None:
    """Follow a template's last build until it succeeds or fails.

    $ aenv pull -d ubuntu:22.04 --name ubuntu && aenv template watch ubuntu
    """
    with Client() as client:
        print(client.builds.wait(template, on_line=_show).id)


def announce(started: Build) -> None:
    say(f"Started: `aenv template watch {started.name}` follows it.")
    print(started.id)


def _show(line: str) -> None:
    say(line.expandtabs())
