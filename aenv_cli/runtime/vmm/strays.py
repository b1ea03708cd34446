"""Machines that nobody owns any more."""

import asyncio
import contextlib
import shutil
from collections.abc import Collection
from pathlib import Path

import psutil

from aenv_cli.runtime.vmm.cgroups import remove_cgroups
from aenv_cli.runtime.vmm.process import VMM_LOG, VmProcess


async def end_machines(folder: Path, *, but: Collection[str]) -> None:
    """Kill the VMMs that no record names, such as one that was being started, and remove their folders."""
    strays = [path for path in folder.glob("*") if path.name not in but]
    if strays:
        for pid in await asyncio.to_thread(_writers_of, [path / VMM_LOG for path in strays]):
            with contextlib.suppress(ProcessLookupError):
                await VmProcess(pid).kill()
    for path in strays:
        remove_cgroups(path)
        shutil.rmtree(path, ignore_errors=True)


def _writers_of(logs: list[Path]) -> list[int]:
    """A VMM has its log as standard error from its first moment, wherever it has moved its root since."""
    files = {(status.st_dev, status.st_ino) for status in (path.stat() for path in logs if path.exists())}
    pids = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{pid}/fd/2").stat()
            if (status.st_dev, status.st_ino) in files:
                pids.append(pid)
    return pids
