"""A coding agent's episode on Debian, replayed on aenv and on gVisor.

In each turn the agent edits a module, runs its tests and commits, and is paused while the model thinks. Every
turn's state is kept. At the end it is forked, and each branch takes one more turn.
"""

import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Protocol

from aenv_cli.bench import gvisor
from aenv_cli.bench.bare import settle
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig, ScratchNode
from aenv_cli.bench.usage import MB, host_memory
from aenv_cli.client import Sandbox

Figures = defaultdict[str, list[float]]
Run = Callable[[str], object]

_TEMPLATE = "base"
_GIT = "git -c user.name=agent -c user.email=agent@example.com"
# The project is a part of Python's library, and its tests are the examples in its docstrings.
_CHECK_OUT = f"""set -e; mkdir /var/tmp/project; cd /var/tmp/project
cp -r /usr/lib/python3.*/difflib.py /usr/lib/python3.*/statistics.py /usr/lib/python3.*/email .
git init -q; git add .; {_GIT} commit -qm start"""
# A turn fails unless the sandbox still holds every earlier one.
_TURN = f"""set -e; cd /var/tmp/project; test "$(git rev-list --count HEAD)" = {{turn}}
echo "def turn_{{turn}}(): return {{turn}}" >>statistics.py
python3 -m doctest difflib.py statistics.py; {_GIT} commit -qam 'turn {{turn}}'"""
_MEASURES = {
    "start": ("Start", "ms"),
    "turn": ("Edit, test and commit", "ms"),
    "pause": ("Pause", "ms"),
    "resume": ("Resume", "ms"),
    "fork": ("Fork into {branches}", "ms"),
    "episode": ("The whole episode of {turns} turns", "ms"),
    "first": ("Stored for the first turn", "MB"),
    "stored": ("Stored for all {turns} turns", "MB"),
    "memory": ("Host memory for {branches} branches", "MB"),
}


class Player(Protocol):
    def start(self) -> None: ...
    def run(self, script: str) -> None: ...
    def pause(self) -> None: ...
    def resume(self) -> None: ...
    def fork(self, count: int) -> list[Run]: ...

    def stored(self) -> int:
        """The bytes that all pauses so far take on the host's disk."""


def _allocated(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir() if path.is_file())


class _Aenv:
    _sandbox: Sandbox

    def __init__(self, node: ScratchNode, stack: ExitStack) -> None:
        self._node = node
        self._stack = stack
        self._before = _allocated(node.home.layers)

    def start(self) -> None:
        self._sandbox = self._stack.enter_context(self._node.start(_TEMPLATE))

    def run(self, script: str) -> None:
        self._sandbox.exec(["sh", "-c", script], check=True)

    def pause(self) -> None:
        self._sandbox.pause()
        self._sandbox.snapshot()

    def resume(self) -> None:
        self._sandbox.resume()

    def fork(self, count: int) -> list[Run]:
        children = self._stack.enter_context(self._sandbox.fork(count))
        return [
            partial(lambda one, script: one.exec(["sh", "-c", script], check=True), one) for one in children
        ]

    def stored(self) -> int:
        return _allocated(self._node.home.layers) - self._before


class _Gvisor:
    def __init__(self, bundle: Path, compression: str, stack: ExitStack) -> None:
        self._bundle = bundle
        self._compression = f"--compression={compression}"
        self._stack = stack
        self._container = self._new_container()
        self._saved: list[Path] = []

    def _new_container(self) -> gvisor.Container:
        made = gvisor.Container(self._bundle)
        self._stack.callback(made.delete)
        return made

    def start(self) -> None:
        self._container.start()

    def run(self, script: str) -> None:
        self._container.run(script)

    def pause(self) -> None:
        self._saved.append(self._container.checkpoint(self._compression))
        self._container.delete()

    def resume(self) -> None:
        self._container.restore()

    def fork(self, count: int) -> list[Run]:
        saved = self._container.checkpoint(self._compression, "--leave-running")
        children = [self._new_container() for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda child: child.restore(saved), children))
        return [child.run for child in children]

    def stored(self) -> int:
        return sum(map(_allocated, self._saved))


def _play(player: Player, figures: Figures, turns: int, branches: int) -> None:
    times: Figures = defaultdict(list)
    settle()
    with timed(times["start"]):
        player.start()
    with timed(times["check out"]):
        player.run(_CHECK_OUT)
    for turn in range(1, turns + 1):
        with timed(times["turn"]):
            player.run(_TURN.format(turn=turn))
        with timed(times["pause"]):
            player.pause()
        settle()
        if turn == 1:
            figures["first"].append(player.stored() / MB)
        with timed(times["resume"]):
            player.resume()
    figures["stored"].append(player.stored() / MB)
    settle()
    before = host_memory()
    with timed(times["fork"]):
        runs = player.fork(branches)
    with ThreadPoolExecutor(os.cpu_count()) as pool, timed(times["branches"]):
        list(pool.map(lambda run: run(_TURN.format(turn=turns + 1)), runs))
    settle()
    figures["memory"].append((host_memory() - before) / MB)
    figures["episode"].append(sum(map(sum, times.values())))
    for name, samples in times.items():
        figures[name] += samples


def run(rig: Rig) -> list[Row]:
    turns, branches = (2, 2) if rig.quick else (5, 4)
    ours: Figures = defaultdict(list)
    # One setting makes gVisor faster and the other smaller, so each row takes the better one.
    theirs: dict[str, Figures] = {"none": defaultdict(list), "flate-best-speed": defaultdict(list)}
    if obstacle := gvisor.obstacle():
        rig.say(f"Leaving gVisor out: {obstacle}.")
        theirs = {}
    with rig.node() as node, node.start(_TEMPLATE), ExitStack() as files:
        bundle = files.enter_context(gvisor.bundle(rig, _TEMPLATE, writable=True)) if theirs else Path()
        for _ in rig.rounds(3):
            with ExitStack() as stack:
                _play(_Aenv(node, stack), ours, turns, branches)
            for compression, figures in theirs.items():
                with ExitStack() as stack:
                    _play(_Gvisor(bundle, compression, stack), figures, turns, branches)
    rows = []
    for key, (words, unit) in _MEASURES.items():
        best = min((figures[key] for figures in theirs.values()), key=statistics.median, default=[])
        measure = words.format(turns=turns, branches=branches)
        rival, is_memory = "gVisor" if best else "", key == "memory"
        rows.append(
            Row(measure, unit, ours[key], rival, best, is_contest=bool(best), is_host_memory=is_memory)
        )
    return rows
