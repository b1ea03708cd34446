"""Starting, resuming and forking, against a cold boot and against the bare VMM's restore."""

import asyncio
import os
from collections import defaultdict

from aenv_cli.bench.bare import Bare, bare_vmm, settle
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import TEMPLATE, Rig


async def _restore_many(bare: Bare, count: int) -> None:
    turns = asyncio.Semaphore(os.cpu_count() or 1)

    async def restore() -> None:
        async with turns:
            await bare.restore()

    await asyncio.gather(*(restore() for _ in range(count)))


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    forks = 2 if rig.quick else 64
    with rig.node() as node:
        node.client.pull(TEMPLATE)
        with bare_vmm(rig, node) as bare:
            # The first of each fills the host's page cache.
            node.start().remove()
            bare.wait(bare.restore())
            for _ in rig.rounds(20):
                bare.wait(bare.clear())
                settle()
                with timed(times["floor"]):
                    guest = bare.wait(bare.restore())
                with timed(times["floor command"]):
                    bare.wait(guest.run("true"))
                bare.wait(bare.clear())
                with timed(times["start"]):
                    sandbox = node.start()
                with sandbox:
                    with timed(times["command"]):
                        sandbox.exec(["true"], check=True)
                    sandbox.pause()
                    with timed(times["resume"]):
                        sandbox.resume()
            for _ in rig.rounds(3):
                with timed(times["boot"]):
                    sandbox = node.start(cold=True)
                sandbox.remove()
            with node.start() as parent:
                for _ in rig.rounds(3):
                    settle()
                    with timed(times["floor fork"]):
                        bare.wait(_restore_many(bare, forks))
                    bare.wait(bare.clear())
                    with timed(times["fork"]):
                        children = parent.fork(forks)
                    for child in children:
                        child.remove()
    with rig.node(ready_machines=2) as node:
        node.start().remove()
        for _ in rig.rounds(20):
            settle()
            with timed(times["ready"]):
                sandbox = node.start()
            with sandbox, timed(times["ready command"]):
                sandbox.exec(["true"], check=True)
    return [
        Row("Start", "ms", times["start"], "cold boot", times["boot"], "faster", at_least=30),
        Row("Start", "ms", times["start"], "floor", times["floor"], at_most=1),
        Row("First command", "ms", times["command"], "floor", times["floor command"]),
        Row("Start with ready_machines", "ms", times["ready"], "floor", times["floor"], at_most=1),
        Row("Its first command", "ms", times["ready command"], "floor", times["floor command"]),
        Row("Resume", "ms", times["resume"], "floor", times["floor"], at_most=1),
        Row(
            f"Fork into {forks}", "ms", times["fork"], "floor, on all cores", times["floor fork"], at_most=1.3
        ),
    ]
