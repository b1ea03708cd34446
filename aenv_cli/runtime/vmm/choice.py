"""Which hypervisor this host uses, and whether it can restore what another one saved."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.config import Settings
from aenv_cli.errors import Incompatible, InvalidInput, MissingDependency
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.boot import find_kernel
from aenv_cli.runtime.vmm import host
from aenv_cli.runtime.vmm.base import Vmm
from aenv_cli.runtime.vmm.firecracker import Firecracker
from aenv_cli.runtime.vmm.qemu import Qemu
from aenv_cli.runtime.vmm.stand_in import STAND_INS
from aenv_cli.runtime.vmm.trial import Verdict, try_boot

_PVM_HINT = "this KVM is PVM, which needs builds of its own: set pvm_kernel and pvm_firecracker"
_RETRY_HINT = "`aenv doctor --fix` repeats the trial boot"


@dataclass(frozen=True)
class Choice:
    vmm: Vmm
    reason: str
    # The setting that names this VMM's guest kernel.
    kernel: str
    # Why each better way was passed over, the best first.
    obstacles: tuple[MissingDependency, ...] = ()
    # None where no trial was needed, or none could be made.
    verdict: Verdict | None = None


class KvmUnusable(MissingDependency):
    """KVM is absent, or a guest did not boot on it."""


async def choose_vmm(settings: Settings, *, download: bool = True, again: bool = False) -> Choice:
    """Take the best that the settings allow: Firecracker, QEMU on KVM, QEMU by emulation.

    `download` lets a trial boot fetch the guest kernel, and `again` repeats trials that failed.
    """
    if stand_in := STAND_INS.get(settings.vmm):
        reason = f"the {settings.vmm} VMM runs no real guest, as the settings ask"
        return Choice(stand_in(), reason, settings.kernel)
    if (settings.vmm, settings.accelerator) == ("firecracker", "emulation"):
        raise InvalidInput("Firecracker cannot run by emulation", hint="unset AENV_VMM or AENV_ACCELERATOR")
    kernel = (settings.pvm_kernel if host.is_pvm() else "") or settings.kernel
    obstacles: list[MissingDependency] = []
    for name, find in _ways_on_kvm(settings).items():
        try:
            if obstacle := host.kvm_obstacle():
                raise KvmUnusable(obstacle, hint="turn virtualization on, and join the group kvm")
            vmm = await asyncio.to_thread(find)
            verdict = await _try(name, vmm, kernel, download=download, again=again)
        except MissingDependency as error:
            obstacles.append(error)
        else:
            reason = f"{name} {vmm.platform.version} runs on {vmm.platform.accelerator.upper()}"
            return Choice(vmm, _because(reason, obstacles), kernel, tuple(obstacles), verdict)
    if settings.vmm == "firecracker" or settings.accelerator == "kvm":
        raise obstacles[0]
    vmm = await asyncio.to_thread(Qemu.find, cpu_model=settings.cpu_model)
    reason = f"QEMU {vmm.platform.version} runs by emulation"
    reason = _because(reason, obstacles[-1:]) if obstacles else f"{reason}, as the settings ask"
    return Choice(vmm, reason, settings.kernel, tuple(obstacles))


def find_emulator(settings: Settings, architecture: Architecture) -> Vmm:
    """Return the VMM for guests that are not of the host's architecture."""
    if stand_in := STAND_INS.get(settings.vmm):
        return stand_in(architecture)
    # Emulation is a weaker boundary, which whoever insists on KVM has ruled out.
    if settings.vmm == "firecracker" or settings.accelerator == "kvm":
        raise MissingDependency(
            f"{architecture.platform} runs here only by QEMU's emulation, which the settings rule out",
            hint="use a node of that architecture, or unset AENV_VMM and AENV_ACCELERATOR",
        )
    return Qemu.find(architecture=architecture)


def _ways_on_kvm(settings: Settings) -> dict[str, Callable[[], Vmm]]:
    ways: dict[str, Callable[[], Vmm]] = {
        "Firecracker": lambda: Firecracker.find(settings),
        "QEMU": lambda: Qemu.find(kvm=True, cpu_model=settings.cpu_model),
    }
    allowed = () if settings.accelerator == "emulation" else ways
    return {name: ways[name] for name in allowed if settings.vmm in ("auto", name.lower())}


async def _try(name: str, vmm: Vmm, setting: str, *, download: bool, again: bool) -> Verdict | None:
    try:
        kernel = await asyncio.to_thread(find_kernel, setting, download=download)
    except MissingDependency:
        if host.is_pvm() and not setting:
            raise KvmUnusable(f"{host.KVM} opens but cannot run the usual guest", hint=_PVM_HINT) from None
        return None  # Snapshots restore without a kernel, and the first boot reports its absence.
    verdict = await try_boot(vmm, kernel, again=again)
    if verdict.failure:
        raise KvmUnusable(
            f"{host.KVM} opens but cannot run the guest (under {name}, {verdict.failure})",
            hint=_PVM_HINT if host.is_pvm() else _RETRY_HINT,
        )
    return verdict


def _because(reason: str, obstacles: list[MissingDependency]) -> str:
    return f"{reason}, because {obstacles[0]}" if obstacles else reason


def check_restorable(snapshot: str, saved: Platform, here: Platform) -> None:
    hint = f"`aenv start --cold {snapshot}` boots from its disk"
    if saved.architecture != here.architecture:
        hint = f"neither its memory nor its disk can run as {here.architecture.platform}"
        difference = f"on {saved.architecture.platform}, not {here.architecture.platform}"
    elif here.architecture != HOST and here.accelerator == "emulation" != saved.accelerator:
        difference = f"on a {saved.architecture.platform} host, which this node can only emulate"
    elif saved.vmm != here.vmm:
        hint += f"; a node with AENV_VMM={saved.vmm} may restore it"
        difference = f"by {saved.vmm}, and this node runs {here.vmm}"
    elif saved.state_format != here.state_format:
        difference = f"by {saved.vmm} {saved.version}, and this node runs {here.version}"
    elif saved.accelerator != here.accelerator:
        difference = f"under {saved.accelerator}, and this node uses {here.accelerator}"
    elif saved.cpu != here.cpu:
        difference = f"on the CPU {saved.cpu}, and this node has {here.cpu}"
    elif lacking := _lacking_features(saved, here):
        difference = f"on a CPU with {', '.join(lacking)}, which this node's lacks"
    else:
        return
    raise Incompatible(f"cannot restore {snapshot}: its memory was saved {difference}", hint=hint)


def _lacking_features(saved: Platform, here: Platform) -> list[str]:
    """A snapshot or a cluster's member that records no features is judged by its CPU's name alone."""
    if here.cpu_features in ("", saved.cpu_features):
        return []
    return sorted(set(saved.cpu_features.split()) - set(here.cpu_features.split()))
