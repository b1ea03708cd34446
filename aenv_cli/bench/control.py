"""The CPU time that aenv's own processes spend on a sandbox's life, which limits a host with many cores."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from aenv_cli.bench import throughput
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig, ScratchNode
from aenv_cli.bench.usage import cpu_seconds
from aenv_cli.runtime.vmm.process import VMM_LOG

Samples = defaultdict[str, list[float]]

# Longer than the node puts anything off: refills, cgroups, flushes and deletions.
_AFTERMATH_SECONDS = 0.8
_REST = 0.1


def control_pids(node: ScratchNode) -> list[int]:
    """The node, then the storage process and any helper of theirs, but no VMM."""
    first, *others = node.processes()
    return [first.pid, *(one.pid for one in others if _is_helper(one))]


class Meter:
    def __init__(self, node: ScratchNode) -> None:
        self._pids = control_pids(node)
        self._node = psutil.Process(self._pids[0])
        self.samples: Samples = defaultdict(list)

    def _read(self, with_tools: bool) -> tuple[float, float]:
        times = self._node.cpu_times()
        tools = times.children_user + times.children_system if with_tools else 0
        on_loop = int(Path(f"/proc/{self._node.pid}/schedstat").read_text().split()[0]) / 1e9
        return cpu_seconds(self._pids) + tools, on_loop

    @contextmanager
    def measuring(self, case: str, count: int, *, with_tools: bool) -> Iterator[None]:
        """`with_tools` adds the programs that the node has run, such as nft. No VMM may end meanwhile."""
        before = self._read(with_tools)
        yield
        time.sleep(_AFTERMATH_SECONDS)
        for key, old, new in zip((case, f"{case} loop"), before, self._read(with_tools), strict=True):
            self.samples[key].append((new - old) * 1000 / count)


def _is_helper(process: psutil.Process) -> bool:
    with suppress(OSError):
        return not os.readlink(f"/proc/{process.pid}/fd/2").endswith(VMM_LOG)
    return False


def _creates(node: ScratchNode, meter: Meter, case: str, count: int) -> None:
    with ExitStack() as sandboxes, meter.measuring(case, count, with_tools=True):
        for _ in range(count):
            sandboxes.enter_context(node.start())
    time.sleep(_AFTERMATH_SECONDS)


def _lives(node: ScratchNode, meter: Meter, count: int) -> None:
    with meter.measuring("life", count, with_tools=False):
        for _ in range(count):
            with node.start() as sandbox:
                sandbox.pause()
                sandbox.resume()


@contextmanager
def _warm_node(rig: Rig, program: Path | None) -> Iterator[tuple[ScratchNode, Meter]]:
    with rig.node(program) as node, node.start():
        _lives(node, Meter(node), 2)
        yield node, Meter(node)


def _costs(rig: Rig) -> list[Samples]:
    """Return ours, and then the baseline's if there is one."""
    count = 3 if rig.quick else 32
    with ExitStack() as stack:
        programs = [None, rig.baseline] if rig.baseline else [None]
        sides = [stack.enter_context(_warm_node(rig, program)) for program in programs]
        for node, meter in sides:
            _creates(node, meter, "growing", count)
        for _ in rig.rounds(3):
            for node, meter in sides:
                _creates(node, meter, "create", count)
            for node, meter in sides:
                _lives(node, meter, count // 2)
        return [meter.samples for _, meter in sides]


def _returns(rig: Rig) -> Samples:
    times: Samples = defaultdict(list)
    with rig.node() as node, node.start() as sandbox:
        sandbox.exec(["true"], check=True)
        saved = sandbox.snapshot()
        for number in range(len(rig.rounds(15)) + 2):
            kept = times if number >= 2 else defaultdict(list)  # The first rounds show what is in demand.
            time.sleep(_REST)
            with timed(kept["start"]):
                other = node.start()
            with other:
                other.exec(["true"], check=True)
                time.sleep(_REST)
                with timed(kept["snapshot"]):
                    newest = other.snapshot()
                other.exec(["true"], check=True)
                time.sleep(_REST)
                with timed(kept["first rollback"]):
                    other.rollback(newest)
            time.sleep(_REST)
            with timed(kept["rollback"]):
                sandbox.rollback(saved)
            sandbox.exec(["true"], check=True)
            time.sleep(_REST)
            with timed(kept["fork"]):
                (child,) = sandbox.fork(1)
            child.remove()
    return times


def run(rig: Rig) -> list[Row]:
    ours, *theirs = _costs(rig)
    times = _returns(rig)

    def cost(measure: str, case: str, target: float) -> Iterator[Row]:
        if theirs:
            yield Row(
                f"CPU for {measure}", "ms", ours[case], "the other aenv", theirs[0][case], at_most=target
            )
        else:
            yield Row(f"CPU for {measure}", "ms", ours[case])
        yield Row("Of that, on the node's event loop", "ms", ours[f"{case} loop"])

    both = [start + snapshot for start, snapshot in zip(times["start"], times["snapshot"], strict=True)]
    return [
        *cost("a create", "create", 0.25),
        *cost("a create that needs a new network slot", "growing", 0.25),
        *cost("a create, a pause, a resume and a removal", "life", 0.4),
        *throughput.run(rig),
        Row(
            "Rollback to a new snapshot",
            "ms",
            times["first rollback"],
            "a start",
            times["start"],
            at_most=1.2,
        ),
        Row(
            "Rollback to the same one again", "ms", times["rollback"], "a start", times["start"], at_most=1.2
        ),
        Row("Fork into one", "ms", times["fork"], "a start and a snapshot", both, at_most=1.2),
    ]
