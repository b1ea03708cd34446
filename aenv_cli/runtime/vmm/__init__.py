"""Hypervisors behind one interface."""

from aenv_cli.runtime.vmm.base import Disk, Load, Machine, MachineSpec, Rates, Vmm
from aenv_cli.runtime.vmm.choice import Choice, check_restorable, choose_vmm
from aenv_cli.runtime.vmm.process import VmProcess
from aenv_cli.runtime.vmm.strays import end_machines

__all__ = [
    "Choice",
    "Disk",
    "Load",
    "Machine",
    "MachineSpec",
    "Rates",
    "VmProcess",
    "Vmm",
    "check_restorable",
    "choose_vmm",
    "end_machines",
]
