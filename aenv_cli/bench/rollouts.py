"""Many busy agents at once: whether any call fails, and how much of the CPU time goes to aenv itself."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from aenv_cli.bench.report import Row
from aenv_cli.bench.rig import Rig, ScratchNode
from aenv_cli.bench.usage import cpu_seconds
from aenv_cli.errors import AenvError

_FILE_BYTES = 64 << 10


def _roll_out(node: ScratchNode, steps: int, number: int) -> list[str]:
    """Return the failures."""
    try:
        with node.start() as sandbox:
            for step in range(steps):
                data = os.urandom(_FILE_BYTES)
                sandbox.files.write("/work/input", data)
                sandbox.exec(f"cd /work && cp input {step} && ls -l | wc -l >count", check=True)
                sandbox.pause()
                sandbox.resume()
                with sandbox.fork() as (branch,):
                    branch.exec(f"cd /work && cmp input {step} && rm input", check=True)
                if sandbox.files.read("/work/input") != data:
                    return [f"rollout {number}: a file has changed"]
    except AenvError as error:
        return [f"rollout {number}: {error}"]
    return []


def _reaped_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.children_user + times.children_system


def run(rig: Rig) -> list[Row]:
    count, steps = (2, 1) if rig.quick else (32, 4)
    with rig.node() as node, ThreadPoolExecutor(count) as pool:
        node.start().remove()
        own = node.processes()
        pids = [process.pid for process in own]
        ours, others = -cpu_seconds(pids), -_reaped_seconds(own[0])
        failures = [
            line for lines in pool.map(partial(_roll_out, node, steps), range(count)) for line in lines
        ]
        # Every sandbox has been removed, so the node has reaped its VMM.
        ours, others = ours + cpu_seconds(pids), others + _reaped_seconds(own[0])
    for line in failures:
        rig.say(line)
    return [
        Row(f"Failures among {count} busy rollouts", "", [len(failures)], at_most=0),
        Row("aenv's own share of their CPU time", "%", [100 * ours / (ours + others)], at_most=20),
    ]
