"""The options that are set inside the guest, from Docker's terms."""

import posixpath
import re
from collections.abc import Iterable
from ipaddress import ip_address
from itertools import starmap

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.network.addresses import GATEWAY
from aenv_cli.runtime.records import GuestSettings
from aenv_cli.server.docker.containers.options import refusal
from aenv_cli.server.docker.containers.request import Config, HostConfig, Ulimit

# Both in the order of their numbers in Linux.
_RESOURCES = (
    *("cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile", "memlock", "as", "locks"),
    *("sigpending", "msgqueue", "nice", "rtprio", "rttime"),
)
_CAPABILITIES = (
    *("CHOWN", "DAC_OVERRIDE", "DAC_READ_SEARCH", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "SETPCAP"),
    *("LINUX_IMMUTABLE", "NET_BIND_SERVICE", "NET_BROADCAST", "NET_ADMIN", "NET_RAW", "IPC_LOCK"),
    *("IPC_OWNER", "SYS_MODULE", "SYS_RAWIO", "SYS_CHROOT", "SYS_PTRACE", "SYS_PACCT", "SYS_ADMIN"),
    *("SYS_BOOT", "SYS_NICE", "SYS_RESOURCE", "SYS_TIME", "SYS_TTY_CONFIG", "MKNOD", "LEASE", "AUDIT_WRITE"),
    *("AUDIT_CONTROL", "SETFCAP", "MAC_OVERRIDE", "MAC_ADMIN", "SYSLOG", "WAKE_ALARM", "BLOCK_SUSPEND"),
    *("AUDIT_READ", "PERFMON", "BPF", "CHECKPOINT_RESTORE"),
)
_DOCKERS_CAPABILITIES = {
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
}
# Each lifts a restriction that a guest does not have.
_UNCONFINED = {
    *("seccomp=unconfined", "apparmor=unconfined", "systempaths=unconfined", "label=disable"),
    "no-new-privileges=false",
}
_NO_NEW_PRIVILEGES = {"no-new-privileges", "no-new-privileges=true"}
_UNLIMITED = -1
_MAX_OPEN_FILES = 1 << 20


def guest_settings(config: Config, host: HostConfig, hosts: Iterable[tuple[str, str]]) -> GuestSettings:
    """`hosts` are names with their addresses, beside those of --add-host."""
    security = {option.replace(":", "=", 1) for option in host.security_opt}
    for option in security - _UNCONFINED - _NO_NEW_PRIVILEGES:
        raise refusal(
            f"--security-opt {option.partition('=')[0]}", "the virtual machine isolates a container"
        )
    sysctls = host.sysctls | ({"kernel.domainname": config.domainname} if config.domainname else {})
    for name in sysctls:
        if not re.fullmatch(r"[\w-]+([./][\w-]+)+", name):
            raise InvalidInput(f"{name!r} cannot name a sysctl")
    return GuestSettings(
        hosts=(*map(_extra_host, host.extra_hosts), *((_word(name), address) for name, address in hosts)),
        nameservers=tuple(map(_address, host.dns)),
        dns_search=tuple(_word(domain) for domain in host.dns_search if domain != "."),
        dns_options=tuple(map(_word, host.dns_options)),
        shm_size=host.shm_size,
        tmpfs=dict(starmap(_tmpfs, host.tmpfs.items())),
        sysctls=sysctls,
        ulimits=tuple(dict(map(_ulimit, host.ulimits)).values()),
        groups=tuple(map(_word, host.group_add)),
        dropped_capabilities=_dropped(host),
        no_new_privileges=bool(security & _NO_NEW_PRIVILEGES),
    )


def _word(text: str) -> str:
    """It goes into a line of /etc/hosts or /etc/resolv.conf."""
    if not re.fullmatch(r"[^\s#]+", text):
        raise InvalidInput(f"{text!r} is not a name", hint="give one word")
    return text


def _address(text: str) -> str:
    try:
        return _word(str(ip_address(text)))
    except ValueError:
        raise InvalidInput(f"invalid IP address: {text!r}") from None


def _extra_host(entry: str) -> tuple[str, str]:
    name, _, address = entry.partition("=" if "=" in entry else ":")
    return _word(name), GATEWAY if address == "host-gateway" else _address(address.strip("[]"))


def _tmpfs(folder: str, options: str) -> tuple[str, tuple[str, ...]]:
    if not folder.startswith("/") or not posixpath.normpath(folder).strip("/"):
        raise InvalidInput(f"invalid mount path: {folder!r}", hint="give an absolute path other than /")
    return folder, ("nosuid", "nodev", "noexec", *filter(None, options.split(",")))


def _ulimit(limit: Ulimit) -> tuple[str, tuple[int, int, int]]:
    if limit.name not in _RESOURCES:
        raise InvalidInput(f"invalid ulimit type: {limit.name}")
    soft, hard = (value % (1 << 64) for value in (limit.soft, limit.hard))
    if min(limit.soft, limit.hard) < _UNLIMITED or soft > hard:
        raise InvalidInput(f"ulimit soft limit must be less than or equal to hard limit: {limit.name}")
    if limit.name == "nofile" and hard > _MAX_OPEN_FILES:
        raise refusal(f"--ulimit nofile={limit.hard}", f"give at most {_MAX_OPEN_FILES}")
    return limit.name, (_RESOURCES.index(limit.name), soft, hard)


def _dropped(host: HostConfig) -> tuple[int, ...]:
    """Root has every capability in a guest. Whoever drops some expects no more than Docker would leave."""
    if not host.cap_drop or host.privileged:
        return ()
    added, dropped = (
        {name.upper().removeprefix("CAP_") for name in given} for given in (host.cap_add, host.cap_drop)
    )
    for name in (added | dropped) - {"ALL", *_CAPABILITIES}:
        raise InvalidInput(f'unknown capability: "CAP_{name}"')
    if "ALL" in added:
        kept = set(_CAPABILITIES) - dropped
    else:
        kept = added if "ALL" in dropped else _DOCKERS_CAPABILITIES - dropped | added
    return tuple(number for number, name in enumerate(_CAPABILITIES) if name not in kept)
