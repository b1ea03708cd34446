"""Starts and reads at the end of a long chain of snapshots that are all kept, so that none is merged."""

from collections import defaultdict

from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import TEMPLATE, Rig, fill_script

FILE_MB = 32
_BLOCKS = FILE_MB * 16


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    depth = 4 if rig.quick else 200
    with rig.node() as node:
        node.client.pull(TEMPLATE)
        with node.start() as sandbox:
            sandbox.exec(fill_script("/data", FILE_MB), check=True)
            for number in range(1, depth + 1):
                # A block far from the last one, so that a read of the file crosses every layer.
                write = (
                    f"dd if=/dev/shm/seed of=/data bs=64k count=1 seek={number * 167 % _BLOCKS} conv=notrunc"
                )
                sandbox.exec(write, check=True)
                sandbox.snapshot({1: "first", depth: "last"}.get(number, ""), sync=number == depth)
        for _ in rig.rounds(11):
            for name in ("first", "last"):
                with timed(times[f"start {name}"]):
                    sandbox = node.start(name)
                with sandbox:
                    read = "dd if=/data of=/dev/null bs=1M iflag=direct"
                    sandbox.exec(f"{read} count=1", check=True)
                    with timed(times[f"read {name}"]):
                        sandbox.exec(read, check=True)
    return [
        Row(
            f"{what} after {depth} snapshots",
            "ms",
            times[f"{key} last"],
            "after one",
            times[f"{key} first"],
            at_most=1.3,
        )
        for what, key in (("Start", "start"), (f"Read {FILE_MB} MiB", "read"))
    ]
