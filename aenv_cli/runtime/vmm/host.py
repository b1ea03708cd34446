"""Facts about the host's processor and its KVM."""

import functools
import os
from pathlib import Path

KVM = Path("/dev/kvm")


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


def cpu_identity() -> str:
    """Name the processor closely enough that a guest saved on it runs on any other of that name."""
    info = cpu_info()
    return f"{info.get('vendor_id')} family {info.get('cpu family')} model {info.get('model')}"


def tsc_khz() -> int:
    # "cpu MHz" moves with frequency scaling; BogoMIPS is twice the time stamp counter's rate.
    return round(float(cpu_info()["bogomips"]) * 500)


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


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
