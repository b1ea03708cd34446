"""Firecracker on KVM."""

from aenv_cli.runtime.vmm.firecracker.driver import Firecracker

__all__ = ["Firecracker"]
