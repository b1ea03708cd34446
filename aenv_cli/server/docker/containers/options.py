"""What becomes of each field of a container's Config and HostConfig. docs/docker-options.md shows this table.

A field that limits or isolates is honoured or refused, never ignored. So an unknown one is refused.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from aenv_cli.errors import InvalidInput

_OWN_KERNEL = "a container has a kernel of its own, and shares nothing with the host or another container"
_USE_CPUS = "--cpus limits the CPU"
_NO_IO_LIMITS = "the disk's speed cannot be limited"
_NO_DEVICES = "a container cannot reach the host's devices"


class Option(NamedTuple):
    fate: Literal["honoured", "meaningless", "refused"]
    # Of `docker run`.
    flag: str
    reason: str = ""
    # The values, or the members of a list, that a refused option may have all the same.
    unless: tuple[object, ...] = ()

    def refuses(self, value: object) -> bool:
        if self.fate != "refused" or not value:
            return False
        return any(_pruned(one) not in self.unless for one in (value if isinstance(value, list) else [value]))


def _pruned(value: object) -> object:
    return {key: one for key, one in value.items() if one} if isinstance(value, dict) else value


def honoured(flag: str = "") -> Option:
    return Option("honoured", flag)


def meaningless(flag: str = "") -> Option:
    return Option("meaningless", flag)


def refused(flag: str, reason: str, *, unless: tuple[object, ...] = ()) -> Option:
    return Option("refused", flag, reason, unless)


_RUNTIME = refused("--runtime", "every container is a virtual machine", unless=("aenv", "runc"))

CONFIG = {
    "Image": honoured(),
    "Entrypoint": honoured("--entrypoint"),
    "Cmd": honoured(),
    "Env": honoured("--env"),
    "User": honoured("--user"),
    "WorkingDir": honoured("--workdir"),
    "Labels": honoured("--label"),
    "Hostname": honoured("--hostname"),
    "Domainname": honoured("--domainname"),
    "Tty": honoured("--tty"),
    "OpenStdin": honoured("--interactive"),
    "StdinOnce": honoured("--interactive"),
    "AttachStdin": honoured("--attach"),
    "AttachStdout": honoured("--attach"),
    "AttachStderr": honoured("--attach"),
    "ExposedPorts": honoured("--expose"),
    "StopSignal": honoured("--stop-signal"),
    "StopTimeout": honoured("--stop-timeout"),
    "Healthcheck": honoured("--health-cmd"),
    "Shell": honoured(),
    "NetworkDisabled": honoured(),
    "Volumes": honoured("--volume"),
    "ArgsEscaped": meaningless(),
    "OnBuild": meaningless(),
    "MacAddress": refused("--mac-address", "every container has the same one"),
    # docker-py sends it here.
    "Runtime": _RUNTIME,
}

HOST_CONFIG = {
    "AutoRemove": honoured("--rm"),
    "RestartPolicy": honoured("--restart"),
    "Init": honoured("--init"),
    "ConsoleSize": honoured(),
    "ContainerIDFile": honoured("--cidfile"),
    "Annotations": honoured("--annotation"),
    "NetworkMode": honoured("--network"),
    "Links": honoured("--link"),
    "PortBindings": honoured("--publish"),
    "PublishAllPorts": honoured("--publish-all"),
    "ExtraHosts": honoured("--add-host"),
    "Dns": honoured("--dns"),
    "DnsOptions": honoured("--dns-option"),
    "DnsSearch": honoured("--dns-search"),
    "Memory": honoured("--memory"),
    # A guest has no swap, which keeps every limit on it.
    "MemorySwap": honoured("--memory-swap"),
    "NanoCpus": honoured("--cpus"),
    "CpuQuota": honoured("--cpu-quota"),
    "CpuPeriod": honoured("--cpu-period"),
    "PidsLimit": honoured("--pids-limit"),
    "Ulimits": honoured("--ulimit"),
    "ShmSize": honoured("--shm-size"),
    "Binds": honoured("--volume"),
    "Mounts": honoured("--mount"),
    "VolumesFrom": honoured("--volumes-from"),
    "Tmpfs": honoured("--tmpfs"),
    "Sysctls": honoured("--sysctl"),
    "GroupAdd": honoured("--group-add"),
    "CapDrop": honoured("--cap-drop"),
    "SecurityOpt": honoured("--security-opt"),
    "CapAdd": meaningless("--cap-add"),
    "Privileged": meaningless("--privileged"),
    "DeviceCgroupRules": meaningless("--device-cgroup-rule"),
    "CgroupnsMode": meaningless("--cgroupns"),
    "UsernsMode": meaningless("--userns"),
    "MemorySwappiness": meaningless("--memory-swappiness"),
    "VolumeDriver": refused("--volume-driver", "the one driver is local", unless=("local",)),
    "ReadonlyRootfs": refused("--read-only", "a container's writes stay on its own disk"),
    "ReadonlyPaths": refused("", _OWN_KERNEL),
    "MaskedPaths": refused("", _OWN_KERNEL),
    "StorageOpt": refused("--storage-opt", "the setting disk_mb gives the size of the disks of new images"),
    "PidMode": refused("--pid", _OWN_KERNEL),
    "UTSMode": refused("--uts", _OWN_KERNEL),
    "IpcMode": refused("--ipc", _OWN_KERNEL, unless=("private", "shareable")),
    "Cgroup": refused("", _OWN_KERNEL),
    "CgroupParent": refused("--cgroup-parent", _OWN_KERNEL),
    "Runtime": _RUNTIME,
    "Isolation": refused("--isolation", "every container is a virtual machine", unless=("default",)),
    "Devices": refused("--device", _NO_DEVICES),
    "DeviceRequests": refused("--gpus", _NO_DEVICES),
    "LogConfig": refused(
        "--log-driver, --log-opt",
        "the node keeps each container's log, with a bound of its own",
        unless=({}, {"Type": "json-file"}, {"Type": "local"}),
    ),
    "MemoryReservation": refused("--memory-reservation", "--memory limits the memory"),
    "OomKillDisable": refused("--oom-kill-disable", "a container that runs out of memory would hang"),
    "OomScoreAdj": refused("--oom-score-adj", _OWN_KERNEL),
    "CpuShares": refused("--cpu-shares", _USE_CPUS),
    "CpusetCpus": refused("--cpuset-cpus", _USE_CPUS),
    "CpusetMems": refused("--cpuset-mems", _OWN_KERNEL),
    "CpuRealtimePeriod": refused("--cpu-rt-period", _USE_CPUS),
    "CpuRealtimeRuntime": refused("--cpu-rt-runtime", _USE_CPUS),
    "CpuCount": refused("--cpu-count", _USE_CPUS),
    "CpuPercent": refused("--cpu-percent", _USE_CPUS),
    "BlkioWeight": refused("--blkio-weight", _NO_IO_LIMITS),
    "BlkioWeightDevice": refused("--blkio-weight-device", _NO_IO_LIMITS),
    "BlkioDeviceReadBps": refused("--device-read-bps", _NO_IO_LIMITS),
    "BlkioDeviceWriteBps": refused("--device-write-bps", _NO_IO_LIMITS),
    "BlkioDeviceReadIOps": refused("--device-read-iops", _NO_IO_LIMITS),
    "BlkioDeviceWriteIOps": refused("--device-write-iops", _NO_IO_LIMITS),
    "IOMaximumIOps": refused("--io-maxiops", _NO_IO_LIMITS),
    "IOMaximumBandwidth": refused("--io-maxbandwidth", _NO_IO_LIMITS),
}


def refusal(what: str, reason: str) -> InvalidInput:
    return InvalidInput(f"aenv cannot honour {what}", hint=reason)


def check(given: Mapping[str, object] | None, table: Mapping[str, Option], place: str) -> None:
    """Refuse the first of an object's fields that is set, and that the table refuses or lacks."""
    known = {name.lower(): option for name, option in table.items()}
    for name, value in (given or {}).items():
        option = known.get(name.lower()) or refused("", "it is an option that this aenv does not know")
        if option.refuses(value):
            raise refusal(
                f"{option.flag} ({place}.{name})" if option.flag else f"{place}.{name}", option.reason
            )
