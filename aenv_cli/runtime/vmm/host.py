"""Facts about the host's processor."""

import functools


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
