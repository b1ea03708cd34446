"""What forks cost the host while they are idle: fresh ones, and ones that have worked."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from aenv_cli.bench.bare import bare_vmm, settle
from aenv_cli.bench.report import Row
from aenv_cli.bench.rig import MEMORY_MB, TEMPLATE, Rig, fill_script
from aenv_cli.bench.usage import MB, cpu_seconds, host_memory

FILES_MB, TOUCHED_MB = 64, 256
# A guest reports what it has freed a few seconds later, a part at a time.
_REPORT_SECONDS = 30


def _percent_of_a_core(pids: Sequence[int], seconds: float) -> float:
    time.sleep(seconds / 2)  # A restored guest first runs the timers that were due.
    before = cpu_seconds(pids)
    time.sleep(seconds)
    return (cpu_seconds(pids) - before) / seconds * 100


def _idle_rows(rig: Rig) -> list[Row]:
    count, seconds = (2, 1) if rig.quick else (100, 15)
    with rig.node() as node:
        with node.start() as parent:
            parent.exec(["true"], check=True)
            settle()
            before = host_memory()
            with parent.fork(count):
                ours = _percent_of_a_core([process.pid for process in node.processes()], seconds)
                each = (host_memory() - before) / count / MB
        with bare_vmm(rig, node) as bare:
            pids = [bare.wait(bare.restore()).machine.process.pid for _ in range(count)]
            theirs = _percent_of_a_core(pids, seconds)
    return [
        Row(f"Host memory for each of {count} idle forks", "MB", [each], at_most=35, is_host_memory=True),
        Row(f"CPU for {count} idle forks", "% of a core", [ours], "bare VMMs", [theirs], at_most=1.2),
    ]


def _overcommit_row(rig: Rig) -> Row:
    count, files, touched = (2, 4, 16) if rig.quick else (50, FILES_MB, TOUCHED_MB)
    with rig.node() as node:
        node.client.pull(TEMPLATE)
        settle()
        before = host_memory()
        with node.start() as parent:
            # Each fork must read the file from its disk, and so cache a copy of its own.
            parent.exec(f"{fill_script('/data', files)}; sync; echo 1 >/proc/sys/vm/drop_caches", check=True)
            work = f"cat /data >/dev/null && dd if=/dev/zero of=/dev/null bs={touched}M count=1"
            with parent.fork(count) as children, ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda child: child.exec(work, check=True), children))
                time.sleep(0 if rig.quick else rig.settings.reclaim_seconds + _REPORT_SECONDS)
                used = (host_memory() - before) / MB
    measure = f"Host memory for {count} forks that read {files} MB, and used and freed {touched} MB"
    promised = count * (MEMORY_MB << 20) / MB
    return Row(measure, "MB", [used], "their RAM", [promised], "less", at_least=15, is_host_memory=True)


def run(rig: Rig) -> list[Row]:
    return [*_idle_rows(rig), _overcommit_row(rig)]
