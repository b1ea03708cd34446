"""Hypervisors behind one interface."""

from aenv_cli.runtime.vmm.base import Disk, Machine, MachineSpec, Vmm
from aenv_cli.runtime.vmm.choice import Choice, check_restorable, choose_vmm
from aenv_cli.runtime.vmm.process import VmProcess

__all__ = ["Choice", "Disk", "Machine", "MachineSpec", "VmProcess", "Vmm", "check_restorable", "choose_vmm"]
