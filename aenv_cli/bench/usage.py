"""What processes and the host use of memory and CPU time."""

import re
import time
from collections.abc import Iterable
from pathlib import Path

MB = 1_000_000
_IN_USE = re.compile(r"(?m)^(?:AnonPages|Cached|Slab|PageTables|SecPageTables|KernelStack|Percpu): +(\d+) kB")


def host_memory() -> int:
    """The bytes that all processes, the page cache and the kernel hold. Only a quiet host shows our part."""
    return sum(map(int, _IN_USE.findall(Path("/proc/meminfo").read_text()))) << 10


def cpu_seconds(pids: Iterable[int]) -> float:
    """To the nanosecond, where /proc counts in ticks. The clock's ID is what clock_getcpuclockid gives."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
