import re
from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.client import Client, Port, Sandbox
from aenv_cli.commands import options
from aenv_cli.commands.connect import enter
from aenv_cli.commands.output import say, warn
from aenv_cli.commands.progress import showing_progress

_WAYS_OUT = ("default", "none")

NetworkOption = Annotated[
    list[str] | None,
    Option(
        "--network",
        metavar="default|none|NETWORK",
        help="A private network to join. With none, only what --allow names is reached. "
        "A snapshot brings its sandbox's rules, unless default, none, --allow or --deny is given.",
    ),
]
Aliases = Annotated[
    list[str] | None,
    Option("--alias", "--network-alias", metavar="NAME", help="Another name for its peers to use."),
]
Allow = Annotated[
    list[str] | None, Option("--allow", metavar="HOST", help="Reach this address, CIDR range or domain.")
]
Deny = Annotated[
    list[str] | None, Option("--deny", metavar="CIDR", help="Never reach this address or range.")
]
Headers = Annotated[
    list[str] | None,
    Option(
        "--header",
        metavar="DOMAIN=HEADER",
        help="Add `NAME: VALUE` to requests for a domain, outside the guest. "
        "In VALUE, ${e2b.secrets.NAME} stands for a secret.",
    ),
]
Publish = Annotated[
    list[str] | None,
    Option(
        "--publish",
        "-p",
        metavar="HOST:GUEST",
        help="Forward a TCP port; on loopback, unless ADDRESS: leads.",
    ),
]


def has_internet(networks: list[str] | None, allow: list[str] | None, deny: list[str] | None) -> bool | None:
    """An allow list on its own means that nothing else is allowed. None leaves it to the snapshot."""
    ways = [one for one in networks or () if one in _WAYS_OUT]
    if not (ways or allow or deny):
        return None
    return ways[-1:] != ["none"] and not (allow and not deny)


def private_networks(networks: list[str] | None) -> list[str]:
    return [one for one in networks or () if one not in _WAYS_OUT]


def headers_of(texts: list[str] | None) -> dict[str, dict[str, str]]:
    headers: dict[str, dict[str, str]] = {}
    for text in texts or ():
        if not (match := re.fullmatch(r"([^=:]+)=([^:]+):(.*)", text, re.DOTALL)):
            # The text is not quoted, since it may hold a token.
            raise BadParameter("--header takes DOMAIN=NAME: VALUE, with no scheme or port in DOMAIN")
        headers.setdefault(match[1].strip(), {})[match[2].strip()] = match[3]
    return headers


def _port(text: str) -> Port:
    pattern = r"(?:(?:(?:\[(.+)\]|([^:]+)):)?(\d{0,5}):)?(\d{1,5})(?:/tcp)?"
    match = re.fullmatch(pattern, text.strip().lower(), re.ASCII)
    if not match or not 0 < int(match[4]) <= 0xFFFF or int(match[3] or 0) > 0xFFFF:
        raise BadParameter(f"-p takes TCP ports as [[ADDRESS:]HOST:]GUEST, not {text!r}")
    address = match[1] or match[2] or "localhost"
    return Port(int(match[4]), int(match[3] or 0), "127.0.0.1" if address == "localhost" else address)


def ports_of(publish: list[str] | None) -> list[Port]:
    return [_port(text) for text in publish or ()]


def announce(sandbox: Sandbox) -> None:
    warn(sandbox.info.warnings)
    for port in sandbox.info.ports:
        say(f"Port {port.guest} is published on {port.address}:{port.host}.")


def start(
    target: Annotated[
        str, Argument(metavar="[TARGET]", help="A template, a snapshot, an image or SANDBOX@STEP.")
    ] = "",
    detach: Annotated[bool, Option("--detach", "-d", help="Print the ID, and open no shell.")] = False,
    name: options.Name = "",
    timeout: Annotated[
        int, Option(metavar="SECONDS", min=0, help="Pause it after this long; 0 is never.")
    ] = 300,
    idle_pause: Annotated[
        int | None, Option(metavar="SECONDS", min=0, help="Pause it when idle this long, until its next use.")
    ] = None,
    publish: Publish = None,
    volume: options.Volumes = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    label: options.Labels = None,
    platform: options.Platform = "",
    cpu: options.Cpus = 0,
    mem: options.Memory = 0,
    disk_size: options.DiskSize = 0,
    init: options.Init = "",
    network: NetworkOption = None,
    alias: Aliases = None,
    allow: Allow = None,
    deny: Deny = None,
    header: Headers = None,
    secure: Annotated[
        bool, Option("--secure", help="Issue its envd token now, not at an SDK's first connect.")
    ] = False,
    cold: Annotated[bool, Option("--cold", help="Boot TARGET's disk; TARGET may also be a sandbox.")] = False,
    record: Annotated[
        bool, Option("--record", help="Take a snapshot after each command, which SANDBOX@STEP names.")
    ] = False,
    extension_params: Annotated[
        str | None,
        Option(metavar="JSON", help="An object for the node's extension, in place of a snapshot's."),
    ] = None,
) -> int:
    """Start a sandbox, and open a shell in it.

    An image that is absent is pulled first. Without TARGET, the template last pulled starts, else the
    built-in `tiny`. Another size costs one boot, which is then cached. The sandbox outlives the shell;
    at its timeout it is paused, not lost.

    $ aenv start ubuntu:22.04
    $ id=$(aenv start -d ubuntu --mem 2G -l task=42)
    $ aenv start -d nginx -p 8080:80 --timeout 0 --idle-pause 60
    $ aenv start -d ubuntu --allow example.com --allow '*.example.org'
    $ aenv start -d base --header 'api.example.com=Authorization: Bearer ${e2b.secrets.token}'
    $ aenv start -d ubuntu --network shop --name app
    $ aenv start -d ubuntu --name web --record
    $ aenv start web@3
    $ aenv start ubuntu --volume /workspace=workspace -v models:/models:ro
    """
    with Client() as client:
        with showing_progress() as progress:
            sandbox = client.start(
                target,
                name=name,
                timeout=timeout,
                env=options.variables(env, env_file),
                labels=options.labels_of(label),
                platform=platform,
                cpus=cpu,
                memory_mb=mem,
                disk_mb=disk_size,
                init=init,
                cold=cold,
                idle_pause=idle_pause,
                ports=ports_of(publish),
                volumes=volume or (),
                secure=secure,
                internet=has_internet(network, allow, deny),
                network=private_networks(network),
                aliases=alias or (),
                allow=allow or (),
                deny=deny or (),
                headers=headers_of(header),
                record=record,
                extension_params=options.json_object(extension_params, "--extension-params"),
                progress=progress,
            )
        announce(sandbox)
        if detach:
            print(sandbox.id)
            return 0
        return enter(sandbox)
