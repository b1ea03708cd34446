"""What a cluster's nodes save by taking blocks from each other, behind the slow link of the suite `lazy`."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.bench.lazy import BYTES_PER_SECOND, COMMAND, LATENCY
from aenv_cli.bench.members import member, member_settings
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig
from aenv_cli.bench.slowstore import BUCKET, slow_store
from aenv_cli.client import Client
from aenv_cli.errors import AenvError, Busy

NODES = 5
_IMAGE = "python"


@contextmanager
def _cold_cluster(rig: Rig, count: int) -> Iterator[list[Client]]:
    """Yield new nodes with empty caches. Each takes one sandbox, so that no two share a node."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=rig.folder)))
        etcd = stack.enter_context(ScratchEtcd(folder / "etcd"))
        settings = replace(member_settings(rig.settings, etcd.url, BUCKET), max_sandboxes=1)
        clients = [stack.enter_context(member(folder / str(number), settings)) for number in range(count)]
        stack.callback(_remove_sandboxes, clients[0])
        for client in clients:
            client.nodes.list()  # Otherwise it learns of the later ones only at its next look at etcd.
        yield clients


def _remove_sandboxes(client: Client) -> None:
    for info in client.sandboxes():
        client.sandbox(info.id).remove()


def _share_image(clients: list[Client]) -> str:
    """Make the image known to every node, with none of its data."""
    image = clients[0].pull(f"{BUCKET}/{_IMAGE}").id
    for client in clients:
        client.snapshots()
    return image


def _first_command(client: Client, image: str, tries: int = NODES) -> str:
    """Return the node that ran it."""
    try:
        sandbox = client.start(image, timeout=0)
    except Busy:  # Two of a burst's starts were sent to one node.
        if not tries:
            raise
        return _first_command(client, image, tries - 1)
    sandbox.exec(COMMAND, check=True)
    return str(sandbox.info.raw["nodeID"])


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    served: defaultdict[int, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=rig.folder) as store:
        rig.say("Pushing Debian with Python")
        with rig.node() as node:
            node.client.push(node.client.pull("base").id, f"file://{store}/{_IMAGE}")
        with slow_store(Path(store), latency=LATENCY, bytes_per_second=BYTES_PER_SECOND) as link:

            def at_once(count: int) -> None:
                with _cold_cluster(rig, count) as clients, ThreadPoolExecutor(count) as pool:
                    link.sent_bytes = 0
                    image = _share_image(clients)
                    with timed(times[f"{count} at once"]):
                        nodes = set(pool.map(_first_command, [clients[0]] * count, [image] * count))
                    served[count].append(link.sent_bytes / 1e6)
                if len(nodes) != count:
                    raise AenvError(f"{count} sandboxes started on {len(nodes)} nodes")

            def in_turn() -> None:
                with _cold_cluster(rig, NODES) as clients:
                    image = _share_image(clients)
                    for label in ("first", "second"):
                        with timed(times[label]):
                            _first_command(clients[0], image)

            rig.say("Starting it in new clusters, behind 20 ms and 100 Mbit/s")
            for _ in rig.rounds(3):
                at_once(1)
                at_once(NODES)
                in_turn()
    first, second, alone = times["first"], times["second"], times["1 at once"]
    return [
        Row(
            f"From the store, {NODES} nodes at once", "MB", served[NODES], "one node", served[1], at_most=1.5
        ),
        Row("First Python on the second node", "ms", second, "on the first", first, "faster", at_least=3),
        Row("First Python on the first node", "ms", first, "a node without peers", alone, at_most=1.2),
    ]
