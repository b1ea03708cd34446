from collections import Counter
from collections.abc import Callable
from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.client.networks import CopyFailed, Network
from aenv_cli.commands import options
from aenv_cli.commands.output import age, for_each, print_json, table, wants_json
from aenv_cli.commands.progress import showing_progress
from aenv_cli.commands.start import Aliases

OneNetwork = Annotated[str, Argument(metavar="NETWORK", help="A name, an ID or a unique prefix of one.")]
SomeNetworks = Annotated[list[str], Argument(metavar="NETWORK...", help="Names, IDs or unique prefixes.")]
Count = Annotated[int, Option("--count", "-n", metavar="N", min=1, help="How many copies.")]
Timeout = Annotated[
    int | None, Option(metavar="SECONDS", min=0, help="The members' timeout, if not their own; 0 is never.")
]


def create(
    name: Annotated[str, Argument(metavar="NAME", help="The network's name.")],
    internal: Annotated[bool, Option("--internal", help="Let its members reach only each other.")] = False,
    label: options.Labels = None,
    subnet: Annotated[str, Option(metavar="CIDR", help="Its addresses, if not a part of 10.89.0.0/16.")] = "",
) -> None:
    """Create a private network, and print its name.

    Its members reach each other by name and alias, over TCP and UDP, and reach no other sandbox.

    $ aenv network create shop
    $ aenv run -d --network shop --name db -e POSTGRES_PASSWORD=x postgres
    $ aenv start -d --network shop --name app python:3.12
    """
    with Client() as client:
        print(
            client.networks.create(
                name, internal=internal, labels=options.labels_of(label), subnet=subnet
            ).name
        )


def _row(network: Network) -> list[object]:
    states = Counter(member.state for member in network.members)
    return [
        network.id,
        network.name,
        network.subnet,
        "yes" if network.internal else "no",
        ", ".join(f"{count} {state}" for state, count in states.items()),
        age(network.created_at),
        options.label_text(network.labels),
    ]


def ls(
    label: Annotated[list[str] | None, options.label_filter_option("networks")] = None,
    quiet: options.Quiet = False,
    output: options.Output = None,
) -> None:
    """List the private networks.

    $ aenv network ls
    $ aenv network rm --force $(aenv network ls -q -l exp=7)
    """
    with Client() as client:
        networks = client.networks.list(labels=options.label_filter(label))
    if quiet:
        for network in networks:
            print(network.id)
    elif wants_json(output):
        print_json([network.raw for network in networks])
    else:
        print(
            table(["ID", "NAME", "SUBNET", "INTERNAL", "MEMBERS", "CREATED", "LABELS"], map(_row, networks))
        )


def inspect(network: OneNetwork) -> None:
    """Print a network and its members, with their addresses and aliases, as JSON.

    $ aenv network inspect shop
    """
    with Client() as client:
        print_json(client.networks.get(network).raw)


def rm(
    networks: SomeNetworks,
    force: Annotated[bool, Option("--force", "-f", help="Remove their members too.")] = False,
) -> int:
    """Remove private networks.

    Without --force, one that has a running, paused or crashed member stays.

    $ aenv network rm --force shop-1f3a9c07
    """
    with Client() as client:
        return for_each(networks, lambda one: client.networks.remove(one, force=force))


def connect(
    network: OneNetwork,
    sandbox: Annotated[str, Argument(metavar="SANDBOX", help="A name, an ID or a unique prefix of one.")],
    alias: Aliases = None,
    ip: Annotated[
        str, Option("--ip", metavar="ADDRESS", help="Its address, if not the first free one.")
    ] = "",
) -> None:
    """Add a sandbox to a private network.

    $ aenv network connect shop cache --alias redis
    """
    with Client() as client:
        client.networks.connect(network, sandbox, aliases=alias or (), address=ip)


def disconnect(
    network: OneNetwork,
    sandbox: Annotated[str, Argument(metavar="SANDBOX", help="A name, an ID or a unique prefix of one.")],
) -> None:
    """Take a sandbox off a private network.

    $ aenv network disconnect shop cache
    """
    with Client() as client:
        client.networks.disconnect(network, sandbox)


def pause(networks: SomeNetworks, sync: options.Sync = False) -> int:
    """Pause all members of a network at one moment.

    The connections between them go on after `aenv network resume`.

    $ aenv network pause shop
    """
    with Client() as client:
        return for_each(networks, lambda one: client.networks.pause(one, sync=sync))


def resume(networks: SomeNetworks, timeout: Timeout = None) -> int:
    """Resume all members of a network.

    $ aenv network resume shop --timeout 3600
    """
    with Client() as client:
        return for_each(networks, lambda one: client.networks.resume(one, timeout=timeout))


def snapshot(
    network: OneNetwork,
    name: options.Name = "",
    label: options.Labels = None,
    expires_in: Annotated[
        int, Option(metavar="SECONDS", min=0, help="Remove it after this long; 0 is never.")
    ] = 0,
    sync: options.Sync = False,
) -> None:
    """Save all members of a network as of one moment, and print the snapshot's ID.

    It is listed, pushed, pulled and removed like any snapshot, and `aenv network start` starts it.

    $ aenv network snapshot shop --name seeded
    $ aenv push seeded s3://bucket/shop
    """
    with Client() as client:
        labels = options.labels_of(label)
        print(client.networks.snapshot(network, name, sync=sync, labels=labels, expires_in=expires_in).id)


def _print_copies(make: Callable[[], list[Network]]) -> None:
    copies: list[Network] = []
    try:
        copies = make()
    except CopyFailed as failure:
        copies = failure.started
        raise
    finally:
        for copy in copies:
            print(copy.name)


def fork(
    network: OneNetwork, count: Count = 1, timeout: Timeout = None, label: options.Labels = None
) -> None:
    """Start copies of a network with all its members, and print the new networks' names.

    All members stop at one moment, and go on in the original and in each copy. Their names for each other,
    their addresses and the connections between them stay. The copy of the member `db` in the network COPY is
    the sandbox COPY-db. Networks that share a member are copied together.

    $ aenv network fork shop -n 4
    $ copy=$(aenv network fork shop); aenv exec $copy-app -- psql -h db
    """
    labels = options.labels_of(label)
    with Client() as client:
        _print_copies(
            lambda: client.networks.fork(network, count, timeout=timeout, labels=labels, partial=True)
        )


def start(
    snapshot: Annotated[
        str, Argument(metavar="SNAPSHOT", help="A network's snapshot, or its URL in a store.")
    ],
    count: Count = 1,
    name: Annotated[str, Option("--name", metavar="NAME", help="The new network's name.")] = "",
    timeout: Timeout = None,
    label: options.Labels = None,
) -> None:
    """Start new networks from a network's snapshot, and print their names.

    $ aenv network start seeded -n 8
    $ aenv network start s3://bucket/shop --name trial
    """
    labels = options.labels_of(label)

    def make() -> list[Network]:
        with Client() as client, showing_progress() as progress:
            return client.networks.start(
                snapshot, count, name=name, timeout=timeout, labels=labels, partial=True, progress=progress
            )

    _print_copies(make)
