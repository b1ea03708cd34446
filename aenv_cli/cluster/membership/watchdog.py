"""Stops a home's VMMs while its node holds no permit, and lets them go on when it has one again.

VMMs outlive a node that is killed or hangs, so this is a process of its own. It runs as a script, with the
standard library alone: `python -IS watchdog.py PERMIT MACHINES LOG_NAME TGKILL_NUMBER`.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

_TICK = 0.1
_LONGEST_SLEEP = 1.0
_TICKS_BETWEEN_SCANS = 5
_libc = ctypes.CDLL(None)


def clock() -> float:
    """Seconds since the host started, with the time that it was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def signal_threads(pid: int, number: int, tgkill: int) -> None:
    """A signal for the whole process may be left to a thread that waits for a store, while the vCPUs run."""
    os.kill(pid, number)
    for thread in os.listdir(f"/proc/{pid}/task"):
        _libc.syscall(*map(ctypes.c_long, (tgkill, pid, int(thread), number)))


def signal_machines(machines: Path, log_name: str, number: int, tgkill: int) -> int:
    """Signal each process that has a machine's log as its standard error, and count them."""
    logs = set()
    for path in machines.glob(f"*/{log_name}"):
        with contextlib.suppress(OSError):
            status = path.stat()
            logs.add((status.st_dev, status.st_ino))
    count = 0
    for pid in filter(str.isdecimal, os.listdir("/proc") if logs else ()):
        with contextlib.suppress(OSError):
            # Asking for the name first keeps us from waiting on another process's stuck file system.
            if os.readlink(f"/proc/{pid}/fd/2").endswith(log_name):
                status = os.stat(f"/proc/{pid}/fd/2")
                if (status.st_dev, status.st_ino) in logs:
                    signal_threads(int(pid), number, tgkill)
                    count += 1
    return count


def watch(permit: Path, machines: Path, log_name: str, tgkill: int) -> None:
    # An earlier watchdog may have left them stopped.
    ticks_stopped = _TICKS_BETWEEN_SCANS
    while True:
        try:
            until, node = permit.read_text().split()
        except FileNotFoundError:
            return
        left = float(until) - clock()
        if left > 0:
            if ticks_stopped:
                signal_machines(machines, log_name, signal.SIGCONT, tgkill)
            ticks_stopped = 0
            time.sleep(max(0.0, min(float(until) - clock(), _LONGEST_SLEEP)))
            continue
        # Again and again, because a start that was under way may bring another VMM.
        if ticks_stopped % _TICKS_BETWEEN_SCANS == 0:
            stopped = signal_machines(machines, log_name, signal.SIGSTOP, tgkill)
            if not stopped and not os.path.exists(f"/proc/{node}"):
                return
        ticks_stopped += 1
        time.sleep(_TICK)


if __name__ == "__main__":
    watch(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
