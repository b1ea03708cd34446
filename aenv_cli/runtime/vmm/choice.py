"""Which hypervisor this host uses, and whether it can restore what another one saved."""

from dataclasses import dataclass

from aenv_cli.config import Settings
from aenv_cli.errors import Incompatible
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.vmm.base import Vmm
from aenv_cli.runtime.vmm.qemu import Qemu


@dataclass(frozen=True)
class Choice:
    vmm: Vmm
    reason: str


async def choose_vmm(settings: Settings) -> Choice:
    return Choice(Qemu.find(cpu_model=settings.cpu_model), "QEMU runs by emulation")


def check_restorable(snapshot: str, saved: Platform, here: Platform) -> None:
    if saved.vmm != here.vmm:
        difference = f"by {saved.vmm}, and this node runs {here.vmm}"
    elif saved.state_format != here.state_format:
        difference = f"by {saved.vmm} {saved.version}, and this node runs {here.version}"
    elif saved.accelerator != here.accelerator:
        difference = f"under {saved.accelerator}, and this node uses {here.accelerator}"
    elif saved.cpu != here.cpu:
        difference = f"on the CPU {saved.cpu}, and this node has {here.cpu}"
    else:
        return
    raise Incompatible(
        f"cannot restore {snapshot}: its memory was saved {difference}",
        hint=f"`aenv start --cold {snapshot}` boots from its disk",
    )
