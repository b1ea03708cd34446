import csv
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client
from aenv_cli.client.builds import Build
from aenv_cli.commands import options
from aenv_cli.commands.output import say
from aenv_cli.errors import InvalidInput

# Past what a node takes, so that it refuses a larger file. This only keeps /dev/zero from filling the memory.
_SECRET_READ_LIMIT = 512 << 10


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
    secret: Annotated[
        list[str] | None,
        Option(metavar="id=ID[,src=FILE|,env=VAR]", help="Offer a secret to RUN --mount=type=secret."),
    ] = None,
    target: Annotated[str, Option(metavar="STAGE", help="Build this stage, not the last.")] = "",
    no_cache: Annotated[bool, Option("--no-cache", help="Run every step again.")] = False,
    platform: options.Platform = "",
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
    $ aenv build . -t my-app --secret id=npmrc,src=.npmrc --secret id=TOKEN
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
            secrets=dict(map(read_secret, secret or ())),
            target=target,
            image=image,
            no_cache=no_cache,
            platform=platform,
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


def read_secret(text: str) -> tuple[str, bytes]:
    """As in Docker, an ID alone names a variable if one is set, and else a file."""
    fields = [field.partition("=") for field in next(csv.reader([text.replace("\n", " ")]))]
    spec = {key.lower().replace("source", "src"): value for key, equals, value in fields if equals}
    name, kind = spec.get("id"), spec.get("type", "")
    if (
        len(spec) < len(fields)
        or spec.keys() - {"id", "src", "env", "type"}
        or not name
        or kind not in ("", "file", "env")
    ):
        # The text is not repeated, since it may be the secret itself.
        raise BadParameter("write id=ID, id=ID,src=FILE or id=ID,env=VARIABLE", param_hint="--secret")
    source = spec.get("env") or spec.get("src") or name
    if spec.get("env") or kind == "env" or (not kind and not spec.get("src") and name in os.environ):
        if source not in os.environ:
            say(f"The secret {name} is empty: its variable is not set.")
        return name, os.fsencode(os.environ.get(source, ""))
    try:
        with open(os.path.expanduser(source), "rb") as file:
            return name, file.read(_SECRET_READ_LIMIT)
    except OSError as error:
        raise InvalidInput(
            f"cannot read the secret {name} from {source}: {error.strerror}",
            hint="name its file with src=FILE, or its variable with env=VARIABLE",
        ) from None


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
