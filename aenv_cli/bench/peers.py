"""What a cluster's nodes save by taking blocks from each other, behind a slow link to the store."""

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
from aenv_cli.bench.slowstore import BUCKET, SlowStore, slow_store
from aenv_cli.client import Client
from aenv_cli.errors import AenvError, Busy

NODES = 5
_IMAGE = "python"
_FAR_LATENCY, _FAR_BYTES_PER_SECOND = 0.05, 20e6 / 8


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


def _at_once(rig: Rig, link: SlowStore, count: int, times: list[float]) -> float:
    """Return the MB that the store has sent."""
    with _cold_cluster(rig, count) as clients, ThreadPoolExecutor(count) as pool:
        link.sent_bytes = 0
        image = _share_image(clients)
        with timed(times):
            nodes = set(pool.map(_first_command, [clients[0]] * count, [image] * count))
        if len(nodes) != count:
            raise AenvError(f"{count} sandboxes started on {len(nodes)} nodes")
        return link.sent_bytes / 1e6


def _in_turn(rig: Rig, *times: list[float]) -> None:
    with _cold_cluster(rig, NODES) as clients:
        image = _share_image(clients)
        for samples in times:
            with timed(samples):
                _first_command(clients[0], image)


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    one, crowd = list[float](), list[float]()
    with tempfile.TemporaryDirectory(dir=rig.folder) as store:
        rig.say("Pushing Debian with Python")
        with rig.node() as node:
            node.client.push(node.client.pull("base").id, f"file://{store}/{_IMAGE}")
        rig.say("Starting it in new clusters, behind 20 ms and 100 Mbit/s")
        with slow_store(Path(store), latency=LATENCY, bytes_per_second=BYTES_PER_SECOND) as link:
            for _ in rig.rounds(3):
                one.append(_at_once(rig, link, 1, times["alone"]))
                crowd.append(_at_once(rig, link, NODES, []))
                _in_turn(rig, times["first"], times["second"])
        rig.say("The same behind 50 ms and 20 Mbit/s")
        with slow_store(Path(store), latency=_FAR_LATENCY, bytes_per_second=_FAR_BYTES_PER_SECOND):
            for _ in rig.rounds(3):
                _in_turn(rig, times["far first"], times["far second"])

    def sooner(measure: str, second: str, first: str) -> Row:
        return Row(measure, "ms", times[second], "on the first", times[first], "faster", at_least=3)

    first, alone = times["first"], times["alone"]
    return [
        Row(f"From the store, {NODES} nodes at once", "MB", crowd, "one node", one, at_most=1.5),
        sooner("First Python on the second node", "second", "first"),
        sooner("The same behind a slower store", "far second", "far first"),
        Row("First Python on the first node", "ms", first, "a node without peers", alone, at_most=1.2),
    ]
