"""Facts about the host's processor and its KVM."""

import functools
import os
import re
from collections import defaultdict
from pathlib import Path

from aenv_cli.architectures import HOST

KVM = Path("/dev/kvm")
# Ubuntu's AppArmor sets it from 23.10 on.
USERNS_RESTRICTION = "kernel.apparmor_restrict_unprivileged_userns"


@functools.cache
def cpu_info() -> dict[str, str]:
    info = {}
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            info[key.strip()] = value.strip()
    return info


def cpu_vendor() -> str:
    return cpu_info().get(HOST.traits.cpu_vendor, "")


def cpu_identity() -> str:
    return HOST.traits.cpu_identity.format_map(defaultdict(lambda: "unknown", cpu_info()))


def cpu_features() -> str:
    """What may differ within one identity: Skylake and Cascade Lake are both model 85."""
    flags = cpu_info().get(HOST.traits.cpu_flags, "").split()
    return " ".join(sorted(flag for flag in flags if re.fullmatch(HOST.traits.cpu_instructions, flag)))


def tsc_khz() -> int:
    """The rate of an emulated x86's time stamp counter: the host's own, or else one tick a nanosecond."""
    # "cpu MHz" moves with frequency scaling; x86's "bogomips" is twice the counter's rate.
    return round(float(cpu_info().get("bogomips", 2000)) * 500)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def read_setting(path: Path | str) -> str:
    """Return a file of /proc or /sys, or "" where this kernel has none."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def restricts_userns() -> bool:
    return read_setting(f"/proc/sys/{USERNS_RESTRICTION.replace('.', '/')}") == "1"


def is_pvm() -> bool:
    """Whether KVM here is PVM, which needs no help from the CPU but runs only guests built for it."""
    return Path("/sys/module/kvm_pvm").exists()


def accelerator() -> str:
    return "pvm" if is_pvm() else "kvm"


def kvm_obstacle() -> str | None:
    try:
        os.close(os.open(KVM, os.O_RDWR))
    except FileNotFoundError:
        return f"{KVM} does not exist"
    except OSError as error:
        return f"{KVM} does not open: {error.strerror}"
    return None
