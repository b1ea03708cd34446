"""What this host can do for aenv, what it lacks, and what to do about that."""

import asyncio
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError, MissingDependency
from aenv_cli.registry.convert.libext2fs import E2FSPROGS_HINT, library
from aenv_cli.runtime import network
from aenv_cli.runtime.boot import find_kernel
from aenv_cli.runtime.boot.image import agent_path
from aenv_cli.runtime.maintenance.tuning import slow_settings
from aenv_cli.runtime.network.kernel import find_tool
from aenv_cli.runtime.storage import choose_block_device, fuse
from aenv_cli.runtime.vmm import Choice, cgroups, choose_vmm, host
from aenv_cli.runtime.vmm.choice import KvmUnusable, find_emulator
from aenv_cli.runtime.vmm.confine import has_user_namespaces
from aenv_cli.runtime.vmm.firecracker import Firecracker, release
from aenv_cli.runtime.vmm.firecracker.driver import SOUND_VSOCK
from aenv_cli.runtime.vmm.stand_in import STAND_INS

# Free space in the home below which the doctor warns, and below which it reports an error.
LOW_SPACE, NO_SPACE = 5 << 30, 256 << 20

Status = Literal["ok", "warning", "error"]
Result = tuple[Status, str, str]


@dataclass(frozen=True)
class Finding:
    name: str
    # With a warning sandboxes run, but lack something. With an error they do not.
    status: Status
    detail: str
    hint: str = ""


async def diagnose(home: Home, settings: Settings, *, fix: bool) -> list[Finding]:
    """Check the host. With `fix`, download what is missing and repeat trial boots that failed."""
    findings = [await _check("kernel", partial(_kernel, settings.kernel, fix)), await _check("agent", _agent)]
    choice = await _choose(settings, again=fix)
    if fix and _release_would_help(settings, choice):
        findings.append(await _check("download", partial(_download, settings), failure="warning"))
        choice = await _choose(settings, again=False)
    checks: dict[str, Callable[[], Result]] = {}
    if settings.vmm in STAND_INS:
        findings.append(
            Finding("vmm", "error", f"the {settings.vmm} VMM runs no real guest", "unset AENV_VMM")
        )
    elif isinstance(choice, Choice):
        findings += _hypervisor(choice)
        checks["confinement"] = partial(_confinement, choice, settings)
    else:
        findings.append(Finding("vmm", "error", choice.message, choice.hint or ""))
    checks |= {
        "cgroups": partial(_cgroups, settings),
        "storage": partial(_storage, settings),
        "conversion": _conversion,
        "templates": _templates,
        "platforms": partial(_platforms, settings),
        "network": partial(_network, settings, not (isinstance(choice, Choice) and choice.vmm.needs_tap)),
        "disk space": partial(_space, home),
    }
    return [*findings, *[await _check(name, check) for name, check in checks.items()]]


async def _check(name: str, check: Callable[[], Result], *, failure: Status = "error") -> Finding:
    try:
        return Finding(name, *await asyncio.to_thread(check))
    except AenvError as error:
        return Finding(name, failure, error.message, error.hint or "")
    except OSError as error:
        return Finding(name, failure, str(error))


async def _choose(settings: Settings, *, again: bool) -> Choice | AenvError:
    try:
        return await choose_vmm(settings, download=False, again=again)
    except AenvError as error:
        return error
    except OSError as error:
        return AenvError(f"cannot make a trial boot: {error}")


def _release_would_help(settings: Settings, choice: Choice | AenvError) -> bool:
    if settings.vmm in ("qemu", *STAND_INS) or settings.accelerator == "emulation" or settings.firecracker:
        return False
    if host.kvm_obstacle() or host.is_pvm() or release.installed_release():
        return False
    if isinstance(choice, Choice):
        kvm_failed = isinstance(choice.obstacles[-1], KvmUnusable) if choice.obstacles else False
        return not isinstance(choice.vmm, Firecracker) and not kvm_failed
    return True


def _download(settings: Settings) -> Result:
    program = release.download_release(settings.firecracker_releases)
    return "ok", f"Firecracker {release.VERSION} is in {program.parent}, and its checksum is right", ""


def _kernel(setting: str, fix: bool) -> Result:
    try:
        return "ok", str(find_kernel(setting, download=fix).image), ""
    except MissingDependency as error:
        if fix or setting:
            raise
        return "warning", f"{error}; the first boot will fetch one", error.hint or ""


def _agent() -> Result:
    if not (agent := agent_path()).is_file():
        return "error", "this aenv lacks its guest agent", "install aenv with pip"
    return "ok", str(agent), ""


def _hypervisor(choice: Choice) -> list[Finding]:
    hint = next((error.hint or "" for error in choice.obstacles[-1:]), "")
    if choice.vmm.platform.accelerator != "emulation":
        if choice.verdict:
            kvm = Finding("kvm", "ok", f"{host.KVM} has booted a guest")
        else:
            kvm = Finding("kvm", "warning", "no trial boot has been made", "run `aenv doctor --fix`")
        tuning = [Finding(name, "warning", *words) for name, *words in slow_settings(choice.vmm.platform.vmm)]
        if isinstance(choice.vmm, Firecracker) and choice.vmm.version < SOUND_VSOCK:
            detail = f"{choice.reason}, but its vsock can hang or drop commands after a snapshot"
            hint = f"use {release.VERSION} or later; what 1.15 has saved then starts only with --cold"
            return [Finding("vmm", "warning", detail, hint), kvm, *tuning]
        return [Finding("vmm", "warning" if choice.obstacles else "ok", choice.reason, hint), kvm, *tuning]
    detail = f"QEMU {choice.vmm.platform.version} by emulation: far slower than KVM, and a weaker boundary"
    cause = choice.obstacles[-1].message if choice.obstacles else "the settings turn it off"
    return [
        Finding("vmm", "warning", detail, "do not rely on it to contain hostile code"),
        Finding("kvm", "warning", cause, hint),
    ]


def _confinement(choice: Choice, settings: Settings) -> Result:
    vmm = choice.vmm
    if os.geteuid():
        what = "in namespaces of its own" if has_user_namespaces() else "with no namespaces"
        return "warning", f"the VMM runs as you, {what}, and can read your files", "run the node as root"
    if not isinstance(vmm, Firecracker):
        return "ok", "each QEMU has its own user, namespaces and a seccomp filter", ""
    if not vmm.jailer:
        cause = f"there is no jailer beside {vmm.program}" if settings.jailer else "the jailer is turned off"
        hint = "put the release's jailer there" if settings.jailer else "unset AENV_JAILER"
        return "warning", f"{cause}: Firecracker has its own user and namespaces, but no chroot", hint
    if choice.verdict and not choice.verdict.seccomp:
        detail = "the jailer confines Firecracker, but this build of it has no seccomp filter"
        return "warning", detail, "use the official release, or a build for musl"
    return "ok", "the jailer gives each Firecracker its own user, chroot and namespaces", ""


def _cgroups(settings: Settings) -> Result:
    if not settings.cgroups:
        return "warning", "the settings turn the limits on each VMM off", "unset AENV_CGROUPS"
    parents = cgroups.find_parents()
    found = {name for parent in parents for name in parent.controllers}
    if missing := [name for name in cgroups.CONTROLLERS if name not in found]:
        detail = (
            f"VMMs run without limits on {', '.join(missing)}; guests still have only their vCPUs and RAM"
        )
        return "warning", detail, "run the node as root, or in a cgroup delegated to its user"
    places = (f"{', '.join(item.controllers)} (v{item.version}) beneath {item.path}" for item in parents)
    return "ok", f"each VMM is limited: {'; '.join(places)}", ""


def _storage(settings: Settings) -> Result:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "error", "/dev/fuse is missing or closed to you", "install fuse3 (Docker: --device /dev/fuse)"
    if os.geteuid() and not shutil.which("fusermount3"):
        return "error", "fusermount3 is not installed", "install the package fuse3"
    fuse.load_library()
    if choose_block_device(settings.block_device)[0] == "fuse":
        return "ok", "FUSE serves disks and memory", ""
    most = host.read_setting("/sys/module/ublk_drv/parameters/ublks_max")
    return "ok", f"ublk serves disks, and FUSE memory; older kernels allow only ublks_max ({most}) disks", ""


def _conversion() -> Result:
    library()
    if missing := [name for name in ("mke2fs", "resize2fs", "e2fsck") if not find_tool(name)]:
        return "error", f"{missing[0]} is not installed", E2FSPROGS_HINT
    return "ok", "libext2fs and e2fsprogs are installed", ""


def _templates() -> Result:
    lost = "the built-in templates other than tiny cannot be made"
    needed = {"mmdebstrap": "mmdebstrap"} | ({"newuidmap": "uidmap"} if os.geteuid() else {})
    if missing := [package for program, package in needed.items() if not shutil.which(program)]:
        return "warning", f"{lost} without {missing[0]}", f"run `sudo apt-get install {' '.join(missing)}`"
    return "ok", "mmdebstrap can make the built-in templates", ""


def _platforms(settings: Settings) -> Result:
    (other,) = set(Architecture) - {HOST}
    try:
        find_emulator(settings, other)
    except MissingDependency as error:
        if settings.platform == other.platform:
            raise
        return "ok", f"{HOST.platform} only, because {error}", ""
    return "ok", f"{HOST.platform}, and {other.platform} by emulation", ""


def _network(settings: Settings, user_mode_available: bool) -> Result:
    kind, reason = network.probe(settings.network, user_mode_available)
    if kind in ("tap", settings.network):
        return "ok", f"{kind}: {reason}", ""
    return "warning", f"{kind}: {reason}", "run the node as root, with nftables installed"


def _space(home: Home) -> Result:
    folder = next(path for path in (home.root, *home.root.parents) if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        return "error", f"{folder} is not a folder that you can write to", "set AENV_HOME to one"
    free = shutil.disk_usage(folder).free
    detail = f"{free / (1 << 30):.1f} GiB are free for {home.root}"
    if free >= LOW_SPACE:
        return "ok", detail, ""
    return "warning" if free >= NO_SPACE else "error", detail, "run `aenv gc`, or move AENV_HOME"
