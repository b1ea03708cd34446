"""What an idle fork costs the host."""

import time
from pathlib import Path

import psutil

from aenv_cli.bench.bare import settle
from aenv_cli.bench.report import Row
from aenv_cli.bench.rig import Rig

_MB = 1_000_000


def _memory(node: psutil.Process) -> int:
    """Count the node, its storage process and its VMMs: their share of mapped pages, and page tables."""
    total = 0
    for process in (node, *node.children(recursive=True)):
        tables = Path(f"/proc/{process.pid}/status").read_text().partition("VmPTE:")[2].split()[0]
        total += process.memory_full_info().pss + (int(tables) << 10)
    return total


def run(rig: Rig) -> list[Row]:
    count = 2 if rig.quick else 20
    with rig.node() as node, node.start() as parent:
        parent.exec(["true"], check=True)
        process = psutil.Process(node.client.status()["pid"])
        settle()
        before = _memory(process)
        with parent.fork(count):
            time.sleep(0 if rig.quick else 10)
            each = (_memory(process) - before) / count / _MB
    return [Row(f"Host memory for each of {count} idle forks", "MB", [each], at_most=35)]
