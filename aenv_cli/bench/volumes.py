"""What a block volume adds to a start, and how much a crowd of its readers fetches."""

import os
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig
from aenv_cli.bench.slowstore import BUCKET, slow_store

# Between two steps, so that what one leaves to the background does not count against the next.
_REST = 0.2
_READER_MEMORY_MB = 256
_LATENCY, _BYTES_PER_SECOND = 0.005, 1e9 / 8
_MOUNTS = {"without": [], "reader": ["/data=base"], "copy": ["/data=copy"], "writer": ["/data=work"]}
# These boot the template's form, and show the node what is in demand.
_UNCOUNTED_ROUNDS = 4


def _starts(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    with rig.node() as node, node.start():  # The standbys last while any sandbox runs.
        volumes = node.client.volumes
        volumes.create("base", mode="ro")
        volumes.create("work")
        for is_counted in [False] * _UNCOUNTED_ROUNDS + [True] * len(rig.rounds(40)):
            volumes.create("copy", from_volume="base")
            taken = times if is_counted else defaultdict(list)
            for case, mounts in _MOUNTS.items():
                time.sleep(_REST)
                with timed(taken[f"both {case}"]):
                    with timed(taken[f"start {case}"]):
                        sandbox = node.start(volumes=mounts)
                    sandbox.exec(["true"], check=True)
                with timed(taken[f"remove {case}"]):
                    sandbox.remove()
            volumes.remove("copy")

    def row(measure: str, step: str, case: str, target: float | None = None) -> Row:
        return Row(
            measure, "ms", times[f"{step} {case}"], "without", times[f"{step} without"], at_most=target
        )

    return [
        row("Start with a read-only volume", "start", "reader", 1.5),
        row("Start with a new copy of a volume", "start", "copy", 1.5),
        row("Start with a volume that has just changed", "start", "writer", 1.5),
        row("Start and first command with the changed one", "both", "writer"),
        row("Removal that saves a volume", "remove", "writer"),
    ]


def _crowd(rig: Rig) -> Row:
    readers, megabytes = (2, 8) if rig.quick else (20, 500)
    with tempfile.TemporaryDirectory(dir=rig.folder) as scratch:
        data, store = Path(scratch) / "data", Path(scratch) / "store"
        data.mkdir()
        with open(data / "set", "wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(megabytes))
        with rig.node() as node:
            volume = node.client.volumes.create("data", from_folder=data)
            stored = node.client.volumes.push(volume, f"file://{store}/data").bytes_uploaded
        with (
            slow_store(store, latency=_LATENCY, bytes_per_second=_BYTES_PER_SECOND) as link,
            rig.node(memory_mb=_READER_MEMORY_MB) as node,
        ):
            node.client.volumes.create("data", mode="ro", image=f"{BUCKET}/data")
            sandboxes = [node.start(volumes={"/data": "data"}) for _ in range(readers)]
            read = "dd if=/data/set of=/dev/null bs=1M iflag=direct"
            with ThreadPoolExecutor(readers) as pool:
                list(pool.map(lambda sandbox: sandbox.exec(read, check=True), sandboxes))
            fetched = link.sent_bytes
    measure = f"Fetched for {readers} readers of a {megabytes} MB volume"
    return Row(measure, "MB", [fetched / 1e6], "its stored size", [stored / 1e6], at_most=1.05)


def run(rig: Rig) -> list[Row]:
    rows = _starts(rig)
    rig.say("Pushing a volume, and reading all of it in each of many sandboxes on a fresh home")
    return [*rows, _crowd(rig)]
