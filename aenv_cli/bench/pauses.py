"""Pausing, against the VMM's own full snapshot of a guest that did the same work."""

from collections import defaultdict

from aenv_cli.bench.bare import bare_vmm, settle
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import TEMPLATE, Rig, fill_script


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    much, little = (20, 2) if rig.quick else (300, 10)
    with rig.node() as node:
        node.client.pull(TEMPLATE)
        with bare_vmm(rig, node) as bare:
            for _ in rig.rounds(5):
                guest = bare.wait(bare.boot())
                bare.wait(guest.run("sh", "-c", fill_script("/dev/shm/data", much)))
                settle()
                times["full"].append(bare.wait(guest.full_snapshot()))
                bare.wait(bare.clear())
                with node.start() as sandbox:
                    for measure, megabytes in (("much", much), ("little", little)):
                        sandbox.exec(fill_script("/dev/shm/data", megabytes), check=True)
                        settle()
                        with timed(times[measure]):
                            sandbox.pause()
                        with timed(times[f"resume {measure}"]):
                            sandbox.resume()
    full = ("the VMM's full snapshot", times["full"])
    return [
        Row(f"Pause, {much} MB changed", "ms", times["much"], *full, "faster", at_least=3),
        Row(
            f"Pause, {much} MB in use, {little} MB changed",
            "ms",
            times["little"],
            *full,
            "faster",
            at_least=15,
        ),
        Row(f"Resume, {much} MB in use", "ms", times["resume little"]),
    ]
