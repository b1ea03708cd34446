"""Settings of the host's kernel that slow sandboxes down, and that only its administrator can change."""

import os
import re
from collections.abc import Iterator

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.runtime.vmm import host
from aenv_cli.runtime.vmm.firecracker.diffs import HUGE_TMPFS

NX_HUGE_PAGES = "/sys/module/kvm/parameters/nx_huge_pages"
ITLB_MULTIHIT = "/sys/devices/system/cpu/vulnerabilities/itlb_multihit"
MOUNTS = "/proc/self/mounts"
# In these, KVM moves a thread between cgroups for each new VM, which waits for an RCU grace period.
_SLOW_FROM, _SLOW_BEFORE = (6, 0, 0), (6, 12, 2)


def slow_settings(vmm: str) -> Iterator[tuple[str, str, str]]:
    """Yield a name, what is wrong and a hint, for each that bears on `vmm` under KVM."""
    if hint := _faster_vm_creation():
        yield "kvm speed", "this kernel can take tens of milliseconds to make each VM, at every start", hint
    if vmm == "firecracker" and "[force]" in host.read_setting(HUGE_TMPFS):
        detail = "every tmpfs has huge pages, so snapshots go through the disk, which is slower"
        yield "huge pages", detail, f"write `never` to {HUGE_TMPFS}"


def _faster_vm_creation() -> str:
    if HOST != Architecture.AMD64:  # Only x86's KVM starts the thread that is slow to move.
        return ""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:3]))
    if not _SLOW_FROM <= version < _SLOW_BEFORE or host.read_setting(NX_HUGE_PAGES) == "never":
        return ""
    mounts = host.read_setting(MOUNTS)
    if "favordynmods" in mounts:
        return ""
    # On a CPU that has the erratum, `never` would let a guest crash the host.
    if host.read_setting(ITLB_MULTIHIT) == "Not affected":
        return "boot with kvm.nx_huge_pages=never"
    if " /sys/fs/cgroup cgroup2 " in mounts:
        return "run `sudo mount -o remount,favordynmods /sys/fs/cgroup`, at each boot"
    return "boot with cgroup_favordynmods=true"
