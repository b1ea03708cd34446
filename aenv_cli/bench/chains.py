"""A long chain of snapshots that are all kept, and so not merged: its steps, starts, reads and removal."""

import itertools
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from aenv_cli.bench.control import control_pids
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import TEMPLATE, Rig, ScratchNode, fill_script
from aenv_cli.bench.usage import cpu_seconds
from aenv_cli.client import Client, Sandbox

FILE_MB = 32
_BLOCKS = FILE_MB * 16
_STEPS_A_ROUND = 3
_POLL_SECONDS = 0.005


class _Episode:
    """A sandbox that keeps a snapshot of each step, on a node of its own."""

    def __init__(self, node: ScratchNode) -> None:
        self.node = node
        self.snapshots: list[str] = []
        node.client.pull(TEMPLATE)
        self.sandbox: Sandbox = node.start()
        self.sandbox.exec(fill_script("/data", FILE_MB), check=True)
        # Under QEMU each step would read those pages again, which would hide what the depth costs.
        self.sandbox.exec("sync; echo 3 >/proc/sys/vm/drop_caches", check=True)
        self.sandbox.pause()
        self.sandbox.resume()

    def go_to(self, depth: int, *, sync: bool = False) -> None:
        for number in range(len(self.snapshots) + 1, depth + 1):
            # A block far from the last one, so that a read of the file crosses every layer.
            seek = number * 167 % _BLOCKS
            write = f"dd if=/dev/shm/seed of=/data bs=64k count=1 seek={seek} conv=notrunc oflag=direct"
            self.sandbox.exec(write, check=True)
            self.snapshots.append(self.sandbox.snapshot(sync=sync or number == depth).id)

    def cpu_ms(self) -> float:
        return 1000 * cpu_seconds(control_pids(self.node))

    def catalog_kb(self) -> float:
        """Without the free pages, of which it keeps a reserve."""
        with closing(sqlite3.connect(self.node.home.catalog)) as db:
            query = "SELECT (page_count - freelist_count) * page_size"
            tables = "pragma_page_count, pragma_freelist_count, pragma_page_size"
            return int(db.execute(f"{query} FROM {tables}").fetchone()[0]) / 1000


def run(rig: Rig) -> list[Row]:
    shallow, middle, deep = (2, 4, 8) if rig.quick else (20, 200, 500)
    with rig.node() as node:
        episode = _Episode(node)
        sizes = [episode.catalog_kb()]
        for depth in (deep // 2, deep):
            episode.go_to(depth)
            sizes.append(episode.catalog_kb())
        growth = Row(
            f"The catalog's growth in the last {deep // 2} of {deep} steps",
            "kB",
            [sizes[2] - sizes[1]],
            "in the first",
            [sizes[1] - sizes[0]],
            at_most=1.3,
        )
        steps = _steps(rig, episode, shallow)
        return [*_starts(rig, episode, (middle, deep)), steps, growth, _removal(episode)]


def _steps(rig: Rig, deep: _Episode, depth: int) -> Row:
    """Each step waits for its flush. A round lasts until the next, so it also has what ran on a timer."""
    measure, rounds = f"CPU for a step at depth {len(deep.snapshots)}", rig.rounds(7)
    with rig.node() as node:
        shallow = _Episode(node)
        shallow.go_to(max(1, depth - len(rounds) * _STEPS_A_ROUND // 2))
        time.sleep(0 if rig.quick else 2)
        used = {episode: [episode.cpu_ms()] for episode in (deep, shallow)}
        for _ in rounds:
            for episode in used:
                episode.go_to(len(episode.snapshots) + _STEPS_A_ROUND, sync=True)
            time.sleep(0 if rig.quick else 1)
            for episode, readings in used.items():
                readings.append(episode.cpu_ms())
    ours, baseline = ([(b - a) / _STEPS_A_ROUND for a, b in itertools.pairwise(one)] for one in used.values())
    return Row(measure, "ms", ours, f"at depth {depth}", baseline, at_most=1.3)


def _starts(rig: Rig, episode: _Episode, depths: tuple[int, ...]) -> list[Row]:
    times: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    start, read = "Start", f"Read {FILE_MB} MiB"
    for _ in rig.rounds(11):
        for depth in (1, *depths):
            with timed(times[start, depth]):
                sandbox = episode.node.start(episode.snapshots[depth - 1])
            with sandbox:
                command = "dd if=/data of=/dev/null bs=1M iflag=direct"
                sandbox.exec(f"{command} count=1", check=True)
                with timed(times[read, depth]):
                    sandbox.exec(command, check=True)
    return [
        Row(
            f"{what} after {depth} snapshots",
            "ms",
            times[what, depth],
            "after one",
            times[what, 1],
            at_most=1.3,
        )
        for depth in depths
        for what in (start, read)
    ]


def _removal(episode: _Episode) -> Row:
    """The sandbox runs on, so the collection also merges all its layers."""
    node, began = episode.node, time.monotonic()
    with _polling(node) as busy:
        for snapshot in episode.snapshots:
            node.client.remove_snapshot(snapshot)
        node.client.collect()
    seconds = time.monotonic() - began
    with _polling(node) as idle:
        time.sleep(seconds)
    measure = f"The longest status call while {len(episode.snapshots)} snapshots are removed and collected"
    return Row(measure, "ms", [max(busy)], "idle for as long", [max(idle)], at_most=5)


@contextmanager
def _polling(node: ScratchNode) -> Iterator[list[float]]:
    """Time status calls for as long as the block runs."""
    times: list[float] = []
    done = threading.Event()

    def poll() -> None:
        while not times or not done.wait(_POLL_SECONDS):
            with timed(times):
                client.status()

    with Client("", home=node.home.root) as client, ThreadPoolExecutor(1) as pool:
        client.status()
        polling = pool.submit(poll)
        try:
            yield times
        finally:
            done.set()
        polling.result()
