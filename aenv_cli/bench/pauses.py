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
                for baseline, start in (("restored", bare.restore), ("booted", bare.boot)):
                    guest = bare.wait(start())
                    bare.wait(guest.run("sh", "-c", fill_script("/dev/shm/data", much)))
                    settle()
                    times[baseline].append(bare.wait(guest.full_snapshot()))
                    bare.wait(bare.clear())
                with node.start() as sandbox:
                    for measure, megabytes in (("much", much), ("little", little)):
                        sandbox.exec(fill_script("/dev/shm/data", megabytes), check=True)
                        settle()
                        with timed(times[measure]):
                            sandbox.pause()
                        with timed(times[f"resume {measure}"]):
                            sandbox.resume()
    pauses = (
        (f"Pause, {much} MB changed", "much", 3),
        (f"Pause, {much} MB in use, {little} MB changed", "little", 15),
    )
    # A restored guest's untouched RAM is a file's, which a full snapshot reads. A booted one's is not there.
    return [
        *(
            Row(measure, "ms", times[key], f"full snapshot, {how}", times[how], "faster", at_least=target)
            for measure, key, target in pauses
            for how in ("restored", "booted")
        ),
        Row(f"Resume, {much} MB in use", "ms", times["resume little"]),
    ]
