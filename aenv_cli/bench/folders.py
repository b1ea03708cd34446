"""A shared folder beside the guest's own disk."""

import os
from collections import defaultdict

from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig, fill_script

_PLACES = ("shared", "own")
_DISK = "the guest's disk"


def run(rig: Rig) -> list[Row]:
    read_mb, write_mb, count = (16, 4, 20) if rig.quick else (128, 32, 200)
    times: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    with rig.node() as node:
        (folder := node.home.root / "shared").mkdir()
        with node.start(volumes=[f"{folder}:/shared"]) as sandbox:
            sandbox.exec(f"mkdir /own && {fill_script('/own/large', read_mb)}", check=True)
            (folder / "large").write_bytes(os.urandom(1 << 20) * read_mb)
            scripts = {
                "write": f"rm -f new && {fill_script('new', write_mb)} && sync new",
                "read": "dd if=large of=/dev/null bs=1M",
                "make": f"mkdir $$ && cd $$ && for n in $(seq {count}); do echo $n >$n; done",
            }
            for _ in rig.rounds(5):
                for name, script in scripts.items():
                    for place in _PLACES:
                        sandbox.exec("sync; echo 3 >/proc/sys/vm/drop_caches", check=True)
                        with timed(times[name, place]):
                            sandbox.exec(script, cwd=f"/{place}", check=True)

    def rates(name: str, amount: int) -> tuple[list[float], str, list[float]]:
        shared, own = ([amount * 1000 / one for one in times[name, place]] for place in _PLACES)
        return shared, _DISK, own

    return [
        Row("Reading a shared folder's file in sequence", "MiB/s", *rates("read", read_mb), at_least=0.5),
        Row("Writing one in sequence", "MiB/s", *rates("write", write_mb)),
        Row("Making small files in a shared folder", "/s", *rates("make", count)),
    ]
