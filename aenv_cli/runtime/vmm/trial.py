"""Whether KVM can run our guest. That /dev/kvm opens proves little, so we boot one, once."""

import asyncio
import fcntl
import hashlib
import os
import re
import resource
import secrets
import time
from contextlib import suppress
from pathlib import Path

import psutil

from aenv_cli.config import download_cache
from aenv_cli.errors import AenvError
from aenv_cli.files import write_atomically
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.agent import Agent
from aenv_cli.runtime.boot import Kernel, prepare_boot_image
from aenv_cli.runtime.network import Link
from aenv_cli.runtime.vmm.base import Machine, MachineSpec, Vmm
from aenv_cli.runtime.vmm.console import CONSOLE_LOG, read_log
from aenv_cli.runtime.vmm.host import KVM, accelerator, boot_id
from aenv_cli.runtime.vmm.strays import end_machines

# A guest that has printed nothing is given up after this much CPU time, which a busy host does not
# shorten. Nested virtualization can be very slow; PVM is not, and there silence is the usual outcome.
SILENT_CPU_SECONDS = {"kvm": 15, "pvm": 2}
# The limits by the clock: for a silent guest that takes no CPU time, and for one that prints.
SILENT_SECONDS, BOOT_SECONDS = 45, 180
_VERSION = 3
# Room for the largest of the distributions' kernels. Only what the guest touches costs anything.
_MEMORY_MB = 512
_KERNEL_LINE = re.compile(rb"Linux version|\[ *\d+\.\d+\]")
_LOOK_SECONDS = 0.05


class Verdict(Record):
    # Empty if the guest booted.
    failure: str = ""
    seccomp: bool = False


async def try_boot(vmm: Vmm, kernel: Kernel, *, again: bool = False) -> Verdict:
    """Return the verdict for this boot of the host. `again` repeats a trial that failed."""
    folder = download_cache() / "trials"
    path = folder / f"{boot_id()}-{_key(vmm, kernel)}.json"
    verdict = _read(path)
    if verdict and not (again and verdict.failure):
        return verdict
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_EX)
        if not again and (verdict := _read(path)):
            return verdict
        await end_machines(folder / "machines", but=())
        try:
            verdict = await _boot(vmm, kernel, folder / "machines" / secrets.token_hex(8))
        finally:
            await end_machines(folder / "machines", but=())
        for old in folder.glob("*.json"):
            if not old.name.startswith(boot_id()):
                old.unlink()
        write_atomically(path, verdict.model_dump_json().encode())
        return verdict


def _key(vmm: Vmm, kernel: Kernel) -> str:
    files = [
        (str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in (*vmm.programs, kernel.image)
    ]
    device = KVM.stat()
    facts = (_VERSION, vmm.platform, files, os.geteuid(), os.getgroups(), device.st_mode, device.st_gid)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _read(path: Path) -> Verdict | None:
    with suppress(FileNotFoundError, ValueError):
        return Verdict.model_validate_json(path.read_bytes())
    return None


async def _boot(vmm: Vmm, kernel: Kernel, folder: Path) -> Verdict:
    image = await asyncio.to_thread(prepare_boot_image, kernel, vmm.transport)
    folder.mkdir(mode=0o700, parents=True)
    # The kernel's first line then comes within milliseconds. `loglevel` lets notices through, not the rest.
    arguments = f"loglevel=6 {vmm.early_console}"
    spec = MachineSpec(folder, 1, _MEMORY_MB, (), Link("none"), kernel_arguments=arguments)
    try:
        machine = await vmm.boot(spec, image)
    except (AenvError, OSError) as error:
        return Verdict(failure=str(error))
    greeting = asyncio.ensure_future(Agent.connect(machine.dial, timeout=BOOT_SECONDS))
    try:
        with suppress(OSError):  # Should we be killed, a guest that spins ends by itself.
            resource.prlimit(machine.process.pid, resource.RLIMIT_CPU, (BOOT_SECONDS, BOOT_SECONDS))
        if await _stays_silent(machine, folder, greeting):
            return Verdict(failure="its kernel printed nothing")
        (await greeting).close()
        return Verdict(seccomp=_seccomp_filters(machine.process.pid) > _seccomp_filters(os.getpid()))
    except AenvError as error:
        return Verdict(failure=error.message)
    finally:
        greeting.cancel()
        await asyncio.gather(greeting, return_exceptions=True)
        await machine.kill()


async def _stays_silent(machine: Machine, folder: Path, greeting: "asyncio.Future[Agent]") -> bool:
    deadline = time.monotonic() + SILENT_SECONDS
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(machine.process.pid)
        allowed = sum(process.cpu_times()[:2]) + SILENT_CPU_SECONDS[accelerator()]
        while not greeting.done() and not _KERNEL_LINE.search(read_log(folder / CONSOLE_LOG)):
            if time.monotonic() > deadline or sum(process.cpu_times()[:2]) > allowed:
                return True
            await asyncio.wait([greeting], timeout=_LOOK_SECONDS)
    return False


def _seccomp_filters(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("Seccomp_filters:")[2].split()[0])
    return 0
