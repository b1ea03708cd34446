from typing import Annotated

from typer import Argument, Option

from aenv_cli.client import Client
from aenv_cli.client.models import Json
from aenv_cli.commands import options
from aenv_cli.commands.output import complain, for_each, print_json, say, size, table, wants_json
from aenv_cli.commands.progress import showing_progress

_NAMES = "An ID, a unique prefix of one, or a host's name"
OwnOrNamed = Annotated[str, Argument(metavar="[NODE]", help=f"{_NAMES}. Without it, the node that answers.")]


def _row(node: Json) -> list[object]:
    metrics, platform = node.get("metrics"), node.get("platform")
    memory = metrics and f"{size(metrics['memoryUsedBytes'])} of {size(metrics['memoryTotalBytes'])}"
    vmm = platform and "{vmm} {version}, {accelerator}, {cpu}".format(**platform)
    if platform and platform.get("architecture", "amd64") != "amd64":
        vmm = f"{vmm}, {platform['architecture']}"
    counts = node.get("sandboxCount", ""), node.get("sandboxPausedCount", "")
    return [
        node["id"],
        node["hostname"],
        node.get("url", ""),
        node["status"],
        *counts,
        memory or "",
        vmm or "",
    ]


def ls(quiet: options.Quiet = False, output: options.Output = None) -> None:
    """List the cluster's nodes.

    A node is ready, cordoned, fenced (cut off from etcd), unreachable (from the node that answers) or down.

    $ aenv node ls
    """
    with Client() as client:
        nodes = client.nodes.list()
    if quiet:
        for node in nodes:
            print(node["id"])
    elif wants_json(output):
        print_json(nodes)
    else:
        print(table(["ID", "HOST", "URL", "STATUS", "RUNNING", "PAUSED", "MEMORY", "VMM"], map(_row, nodes)))


def drain(
    node: OwnOrNamed = "",
    until_restart: Annotated[bool, Option("--until-restart", help="Let its next start uncordon it.")] = False,
) -> int:
    """Cordon a node, and move its sandboxes to the others.

    They keep their memory, processes and timeouts; open connections to them are cut. One that cannot move
    goes on where it is, and the exit code is 1.

    $ aenv node drain 3f2a
    """
    with Client() as client, showing_progress() as progress:
        drained = client.nodes.drain(node, until_restart=until_restart, progress=progress)
    for failure in drained.failures:
        complain(failure)
    say(f"Node {drained.node_id} is cordoned. Sandboxes moved: {drained.moved}.")
    return 1 if drained.failures else 0


def uncordon(node: OwnOrNamed = "") -> None:
    """Let a drained node take sandboxes again.

    $ aenv node uncordon 3f2a
    """
    with Client() as client:
        client.nodes.uncordon(node)


def rm(nodes: Annotated[list[str], Argument(metavar="NODE...", help=f"{_NAMES}.")]) -> int:
    """Forget nodes that are gone for good.

    The sandboxes that were lost with them are given up, and their part of the store is freed in time.

    $ aenv node rm 3f2a
    """
    with Client() as client:
        return for_each(nodes, client.nodes.remove)
