"""The fork of a network of three, beside a fork of each of three sandboxes."""

import time

from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig

_MEMBERS = 3
# Between two steps, so that what one leaves to the background does not count against the next.
_REST = 0.7


def run(rig: Rig) -> list[Row]:
    together: list[float] = []
    apart: list[float] = []
    with rig.node() as node:
        networks = node.client.networks
        network = networks.create("bench")
        members = [node.start(network=network.name) for _ in range(_MEMBERS)]
        singles = [node.start() for _ in range(_MEMBERS)]
        for _ in rig.rounds(15):
            for sandbox in (*members, *singles):
                sandbox.exec(["true"], check=True)
            time.sleep(_REST)
            with timed(together):
                (copy,) = networks.fork(network)
            networks.remove(copy, force=True)
            time.sleep(_REST)
            with timed(apart):
                children = [child for single in singles for child in single.fork()]
            for child in children:
                child.remove()
    return [Row("Fork of a network of three", "ms", together, "three single forks", apart, at_most=1.2)]
