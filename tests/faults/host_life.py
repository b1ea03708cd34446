"""One life of an emulated host: report what the last one left, then save state until the power goes.

Each line of its output is JSON. Its argument is the first stamp to use.
"""

import itertools
import json
import sys

from aenv_cli.client import Client
from tests.faults.rig import stamp, stamp_of


def tell(**facts) -> None:
    print(json.dumps(facts), flush=True)


def report(client: Client) -> None:
    problems = [problem.detail for problem in client.fsck(deep=True).problems]
    worker, found = client.sandbox("worker"), {}
    state = worker.refresh().state
    for snapshot in client.snapshots("snapshot"):
        with client.start(snapshot) as sandbox:
            found[snapshot.names[0]] = stamp_of(sandbox)
    worker.resume()
    tell(problems=problems, state=state, worker=stamp_of(worker), snapshots=found)


def work(client: Client, first: int) -> None:
    worker = client.sandbox("worker")
    for number in itertools.count(first):
        stamp(worker, number)
        is_snapshot, sync = number % 2 == 0, number % 3 == 0
        worker.snapshot(f"s{number}", sync=sync) if is_snapshot else worker.pause(sync=sync)
        tell(saved=number, snapshot=is_snapshot, sync=sync)


if __name__ == "__main__":
    with Client() as node:
        if node.sandboxes():
            report(node)
        else:
            node.start("tiny", name="worker", timeout=0)
        work(node, int(sys.argv[1]))
