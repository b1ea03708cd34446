"""Starting, resuming and forking, against a cold boot and against the bare VMM's restore."""

import asyncio
import os
import time
from collections import defaultdict

from aenv_cli.bench.bare import Bare, bare_vmm, settle
from aenv_cli.bench.report import Row, percentile, timed
from aenv_cli.bench.rig import Rig, ScratchNode

Times = defaultdict[str, list[float]]
# Between two steps, so that what one leaves to the background does not count against the next.
_REST = 0.1


async def _restore_many(bare: Bare, count: int) -> None:
    turns = asyncio.Semaphore(os.cpu_count() or 1)

    async def restore() -> None:
        async with turns:
            await bare.restore()

    await asyncio.gather(*(restore() for _ in range(count)))


def _floor(bare: Bare, times: Times) -> None:
    time.sleep(_REST)
    with timed(times["floor"]):
        guest = bare.wait(bare.restore())
    with timed(times["floor command"]):
        bare.wait(guest.run("true"))
    bare.wait(bare.clear())


def _life(node: ScratchNode, times: Times, case: str) -> None:
    time.sleep(_REST)
    with timed(times[f"start {case}"]):
        sandbox = node.start()
    with sandbox:
        with timed(times[f"command {case}"]):
            sandbox.exec(["true"], check=True)
        sandbox.pause()
        time.sleep(_REST)
        with timed(times[f"resume {case}"]):
            sandbox.resume()


def _measure(rig: Rig, forks: int) -> Times:
    times: Times = defaultdict(list)
    with rig.node() as node, node.start() as parent, bare_vmm(rig, node) as bare:
        # These fill the host's page cache, and show the node what is in demand.
        for _ in range(2):
            _floor(bare, defaultdict(list))
            _life(node, defaultdict(list), "")
        for _ in rig.rounds(100):
            _floor(bare, times)
            _life(node, times, "usual")
        for _ in rig.rounds(3):
            with timed(times["boot"]):
                sandbox = node.start(cold=True)
            sandbox.remove()
        for _ in rig.rounds(3):
            settle()
            with timed(times["floor fork"]):
                bare.wait(_restore_many(bare, forks))
            bare.wait(bare.clear())
            with timed(times["fork"]):
                children = parent.fork(forks)
            for child in children:
                child.remove()
    for case, setting in (("first", {"standby_machines": 0}), ("ready", {"ready_machines": 2})):
        with rig.node(**setting) as node:
            node.start().remove()
            for _ in rig.rounds(15):
                settle()
                _life(node, times, case)
    return times


def run(rig: Rig) -> list[Row]:
    forks = 2 if rig.quick else 64
    times = _measure(rig, forks)

    def by_floor(measure: str, key: str, target: float | None = None) -> Row:
        floor = times["floor command" if key.startswith("command") else "floor"]
        return Row(measure, "ms", times[key], "floor", floor, at_most=target)

    rows = []
    for verb in ("Start", "Resume"):
        ours = times[key := f"{verb.lower()} usual"]
        rows += [
            by_floor(verb, key, 1),
            Row(verb, "ms", ours, "cold boot", times["boot"], "faster", at_least=30),
            Row(f"{verb}, 99th percentile", "ms", [percentile(ours, 99)], "its median", ours, at_most=2),
        ]
    return [
        *rows,
        by_floor("First command", "command usual"),
        by_floor("Start with no standby", "start first"),
        by_floor("Resume with no standby", "resume first"),
        by_floor("Start with ready_machines", "start ready"),
        by_floor("Its first command", "command ready"),
        Row(
            f"Fork into {forks}", "ms", times["fork"], "floor, on all cores", times["floor fork"], at_most=1.3
        ),
    ]
