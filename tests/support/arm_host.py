"""An emulated ARM64 host that offers KVM, made of the distribution's packages, with a wheel installed on it.

aenv's own agent is its PID 1, and runs the test's commands. It reaches only the ports that it is given.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest.mock import patch

import pytest

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.config import download_cache
from aenv_cli.runtime.agent import Agent, Command, GuestNetwork, Identity
from aenv_cli.runtime.boot import Kernel, find_kernel, prepare_boot_image
from aenv_cli.runtime.boot.kernel import choose_packages, decompress
from aenv_cli.runtime.boot.modules import ModuleTree
from aenv_cli.runtime.boot.packages import (
    apt_options,
    cached,
    find_archives,
    for_architecture,
    unpack_packages,
)
from aenv_cli.runtime.network import GATEWAY, GUEST_ADDRESS, GUEST_PREFIX, USER_NETDEV_OPTIONS
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.runtime.vmm.process import connect, listen

ARM64 = Architecture.ARM64
# Where the host finds the servers of the test, each at the port that it has out here.
OUTSIDE = "10.0.2.100"
# A Firecracker for ARM64. Without one, the tests that need it are skipped.
FIRECRACKER = "TEST_ARM64_FIRECRACKER"
UBLK_MODULE = "/root/ublk_drv.ko"
BASICS = ("base-files", "bash", "dash", "coreutils", "procps", "grep", "sed")
_PACKAGES = (
    *(*BASICS, "python3", "qemu-system-arm", "qemu-system-x86"),
    *("e2fsprogs", "util-linux", "mount", "nftables", "kmod"),
)
ACCOUNTS = {"etc/passwd": b"root:x:0:0:root:/root:/bin/bash\n", "etc/group": b"root:x:0:\n"}
_PYTHON = f"python{sysconfig.get_python_version()}"


def _run(*argv) -> str:
    done = subprocess.run(list(map(str, argv)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def unpacked_system(name: str, packages: Sequence[str]) -> Path:
    """Return a tar of ARM64 packages. Their scripts are not run, which would need an emulator."""

    def make(folder: Path) -> None:
        suite, (keyring, sources) = find_archives(ARM64, hint="")
        options = ("--variant=extract", "--architectures=arm64", "--skip=check/qemu", f"--keyring={keyring}")
        _run(
            "mmdebstrap", *options, f"--include={','.join(packages)}", suite, folder / "system.tar", *sources
        )

    return cached(f"tests/arm64-{name}", make) / "system.tar"


def kernel_with_16k_pages() -> Kernel:
    def make(folder: Path) -> None:
        with apt_options(ARM64, hint="") as options:
            offered = _run("apt-cache", *options, "pkgnames", "linux-image-").split()
            name = choose_packages(offered, ARM64)[0].replace("cloud-arm64", "arm64-16k")
            if name not in offered or "16k" not in name:
                pytest.skip("the distribution has no kernel with pages of 16 KiB")
            unpack_packages([name], folder, hint="", options=options)

    return find_kernel(str(cached("tests/arm64-kernel-16k", make)), ARM64)


def make_disk(wheel: Path, folder: Path) -> Path:
    """All that would be slow inside is done out here: installing, compiling and unpacking."""
    (root := folder / "root").mkdir()
    _run("tar", "-xf", unpacked_system("host-2", _PACKAGES), "-C", root)
    for name, content in ACCOUNTS.items():
        (root / name).write_bytes(content)
    if not (root / "usr/bin" / _PYTHON).exists():
        pytest.skip("the tests do not run on the distribution's version of Python")
    _install(wheel, root)
    _fill_download_cache(root / "root/.cache/aenv")
    if firecracker := os.environ.get(FIRECRACKER):
        for program in Path(firecracker), Path(firecracker).with_name("jailer"):
            if program.exists():
                shutil.copy(program, root / "usr/bin")
    _run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root, folder / "disk", "16G")
    shutil.rmtree(root)
    return folder / "disk"


def _install(wheel: Path, root: Path) -> None:
    site = root / "usr/local/lib" / _PYTHON / "dist-packages"
    tags = [f"--platform=manylinux{version}_aarch64" for version in ("2014", "_2_17", "_2_28")]
    _run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--only-binary=:all:",
        *tags,
        "--target",
        site,
        wheel,
    )
    script = (site / "bin/aenv").read_text()
    (root / "usr/bin/aenv").write_text("#!/usr/bin/python3\n" + script.partition("\n")[2])
    (root / "usr/bin/aenv").chmod(0o755)
    subprocess.run([sys.executable, "-m", "compileall", "-qq", root / "usr/lib" / _PYTHON])


def _fill_download_cache(cache: Path) -> None:
    """It has no network, so it gets both platforms' kernels and `tiny`, under its own names for them."""
    for architecture in Architecture:
        kernel = find_kernel("", architecture)
        BUILTINS["tiny"](architecture)
        for name in ("kernel", "templates/tiny-2"):
            inside = name if architecture == ARM64 else f"{name}-{architecture}"
            source = download_cache() / for_architecture(name, architecture)
            shutil.copytree(source, cache / inside, symlinks=True)
        with patch.dict(os.environ, XDG_CACHE_HOME=str(cache.parent)):
            for transport in ("serial", "vsock") if architecture == ARM64 else ("serial",):
                prepare_boot_image(kernel, transport)


def run_on_host(
    disk: Path,
    kernel: Kernel,
    argv: Sequence[str],
    env: Mapping[str, str],
    ports: Sequence[int],
    folder: Path,
) -> tuple[int, str]:
    """Boot the host, run one command, and return its status and output. The disk stays as it was."""
    if HOST == ARM64:
        pytest.skip("this is an ARM64 host, on which the other tests show more")
    image = prepare_boot_image(kernel, "serial")
    forwards = "".join(f",guestfwd=tcp:{OUTSIDE}:{port}-cmd:busybox nc 127.0.0.1 {port}" for port in ports)
    with listen(folder / "agent.sock") as agent:
        qemu = [
            *("nice", "qemu-system-aarch64", "-nodefaults", "-display", "none", "-no-reboot", "-m", "4096"),
            # Its clock counts instructions, so that a busy machine out here causes no timeout in there.
            *("-icount", "shift=0"),
            *("-machine", "virt,virtualization=on,gic-version=3", "-cpu", "neoverse-n1"),
            *("-kernel", image.kernel, "-initrd", image.initramfs, "-serial", f"file:{folder}/console.log"),
            *("-append", "console=ttyAMA0 quiet panic=-1 mitigations=off nowatchdog net.ifnames=0"),
            *("-chardev", f"socket,id=agent,fd={agent.fileno()},server=on,wait=off"),
            *("-device", "virtio-serial-device", "-device", "virtserialport,chardev=agent,name=aenv"),
            *("-drive", f"if=none,id=root,file={disk},format=raw,snapshot=on"),
            *("-netdev", f"user,id=net,{USER_NETDEV_OPTIONS},restrict=on{forwards}"),
            *("-device", "virtio-blk-device,drive=root", "-device", "virtio-net-device,netdev=net"),
        ]
        with subprocess.Popen(qemu, stdin=subprocess.DEVNULL, pass_fds=[agent.fileno()]) as process:
            try:
                return asyncio.run(_command(folder, kernel, argv, env))
            finally:
                process.kill()


async def _command(
    folder: Path, kernel: Kernel, argv: Sequence[str], env: Mapping[str, str]
) -> tuple[int, str]:
    async def dial():
        return connect(folder / "agent.sock")

    agent = await Agent.connect(dial, timeout=600, identity=Identity("arm-host"))
    try:
        await agent.setup(network=GuestNetwork(GUEST_ADDRESS, GUEST_PREFIX, GATEWAY, ""))
        # A guest's initramfs has all of the modules that a host needs, but for this one.
        (ublk,) = ModuleTree(kernel.modules).load_order(["ublk_drv"])
        await agent.files.write(UBLK_MODULE, decompress(ublk.path.read_bytes(), ublk.name))
        usual = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "AENV_NETWORK": "none"}
        process = await agent.spawn(Command(argv, env=usual | dict(env), cwd="/root"))
        clock = asyncio.create_task(_correct_clock(agent, usual))
        # A run takes many minutes, and this file shows how far it is.
        with open(folder / "output.log", "wb", buffering=0) as log:
            async for output in process:
                log.write(output.data)
        clock.cancel()
        return (await process.wait()).status, (folder / "output.log").read_text(errors="replace")
    finally:
        agent.close()


async def _correct_clock(agent: Agent, env: Mapping[str, str]) -> None:
    """It falls behind, and S3 refuses a signature that is 15 minutes old."""
    while True:
        await asyncio.sleep(480)
        await agent.run(Command(["date", f"--set=@{time.time():.0f}"], env=env))
