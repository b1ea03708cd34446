"""What differs on an ARM64 host, checked on any host. test_arm_host.py runs on an emulated one."""

import gzip
import struct

import numpy as np
import pytest
import zstandard

from aenv_cli.architectures import HOST, Architecture, parse_platform
from aenv_cli.config import Settings
from aenv_cli.errors import Incompatible, InvalidInput, MissingDependency
from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.boot.archives import distribution_archives
from aenv_cli.runtime.boot.kernel import unpack_kernel
from aenv_cli.runtime.vmm import check_restorable, host, pagemap
from aenv_cli.runtime.vmm.choice import find_emulator
from aenv_cli.runtime.vmm.qemu import Qemu
from tests.platforms.conftest import FOREIGN

AMD64, ARM64 = Architecture
IMAGE = b"MZ" + bytes(0x36) + b"ARM\x64" + bytes(range(256))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", None),
        ("linux", None),
        ("linux/arm64/v8", ARM64),
        (" Linux/AArch64\r", ARM64),
        ("arm64", ARM64),
        ("linux/x86_64", AMD64),
        ("linux/amd64/v2", AMD64),
    ],
)
def test_a_platform_is_read_as_docker_reads_it(text, expected):
    assert parse_platform(text) is expected


@pytest.mark.parametrize("text", ["windows/amd64", "linux/arm/v7", "linux/", "linux/amd64,linux/arm64"])
def test_any_other_platform_is_refused(text):
    with pytest.raises(InvalidInput, match="linux/amd64 or linux/arm64"):
        parse_platform(text)


def test_a_manifest_without_an_architecture_is_x86():
    old = '{"id": "00000000", "created": "2026-01-01", "cpus": 1, "memory_mb": 1, "disk": {"size": 1}}'
    manifest = Manifest.model_validate_json(old)
    assert (manifest.architecture, manifest.model_dump()["version"]) == (AMD64, 1)
    assert manifest.model_copy(update={"architecture": ARM64}).model_dump()["version"] == 2


def self_unpacking(payload: bytes) -> bytes:
    return b"MZ\0\0zimg" + struct.pack("<II", 64, len(payload)) + bytes(48) + payload + b"unpacker"


@pytest.mark.parametrize("file", [IMAGE, gzip.compress(IMAGE), self_unpacking(zstandard.compress(IMAGE))])
def test_each_form_of_an_arm_kernel_unpacks_for_arm_alone(file):
    assert unpack_kernel(file, "vmlinuz", ARM64) == IMAGE
    with pytest.raises(InvalidInput, match="no kernel for linux/amd64"):
        unpack_kernel(file, "vmlinuz", AMD64)


def test_ubuntu_keeps_the_other_architecture_in_another_archive():
    listing = "Ubuntu http://de.archive.ubuntu.com/ubuntu/ noble main\n"
    assert distribution_archives(listing, "noble").lines == [
        "deb http://de.archive.ubuntu.com/ubuntu/ noble main"
    ]
    assert distribution_archives(listing, "noble", FOREIGN).lines == [
        f"deb {FOREIGN.traits.ubuntu_archive} noble main"
    ]


def test_an_arm_cpu_is_known_by_its_part_and_its_instructions(monkeypatch):
    def platform_on(part: str, features: str):
        info = {"CPU implementer": "0x41", "CPU variant": "0x3", "CPU part": part, "CPU revision": "1"}
        monkeypatch.setattr(host, "cpu_info", lambda: info | {"Features": features, "BogoMIPS": "243.75"})
        return Qemu("qemu", "10.0.0", kvm=True, cpu_model="", architecture=ARM64).platform

    monkeypatch.setattr(host, "HOST", ARM64)
    n1 = platform_on("0xd0c", "fp asimd evtstrm atomics ssbs")
    check_restorable("s", n1, platform_on("0xd0c", "fp asimd atomics"))
    with pytest.raises(Incompatible, match="with atomics"):
        check_restorable("s", n1, platform_on("0xd0c", "fp asimd"))
    with pytest.raises(Incompatible, match=r"part 0xd0c .* part 0xd40"):
        check_restorable("s", n1, platform_on("0xd40", "fp asimd atomics"))
    assert host.tsc_khz() == 1_000_000


def test_memory_from_the_other_kind_of_host_is_refused():
    native, emulated = (
        Qemu("qemu", "10.0.0", kvm=False, cpu_model="", architecture=one) for one in (HOST, FOREIGN)
    )
    with pytest.raises(Incompatible, match=f"saved on {FOREIGN.platform}, not {HOST.platform}"):
        check_restorable("s", emulated.platform, native.platform)
    with pytest.raises(
        Incompatible, match=f"on a {FOREIGN.platform} host, which this node can only"
    ) as caught:
        check_restorable("s", emulated.platform.model_copy(update={"accelerator": "kvm"}), emulated.platform)
    assert "--cold" in caught.value.hint


def test_a_node_that_may_not_or_cannot_emulate_says_so(tmp_path, monkeypatch):
    with pytest.raises(MissingDependency, match="the settings rule out"):
        find_emulator(Settings(accelerator="kvm"), FOREIGN)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MissingDependency, match=f"{FOREIGN.traits.qemu.program} is not installed"):
        find_emulator(Settings(), FOREIGN)


def test_a_qemu_without_the_emulated_arm_cpu_serves_only_kvm(tmp_path, monkeypatch):
    (program := tmp_path / ARM64.traits.qemu.program).write_text("#!/bin/sh\necho QEMU version 6.2.0")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Qemu.find(kvm=True, architecture=ARM64).platform.version == "6.2.0"
    with pytest.raises(MissingDependency, match=r"is not QEMU 7\.1 or later"):
        Qemu.find(architecture=ARM64)


@pytest.mark.parametrize("size", [4 << 10, 16 << 10, 64 << 10])
def test_a_written_page_of_the_host_stands_for_all_the_guests_pages_in_it(size, tmp_path, monkeypatch):
    monkeypatch.setattr(pagemap, "HOST_PAGE", size)
    present, of_file, parts = 1 << 63, 1 << 61, size // pagemap.PAGE
    np.array([present, 0, present | of_file, present, 0], np.uint64).tofile(tmp_path / "pagemap")
    with open(tmp_path / "pagemap", "rb") as table:
        assert pagemap.read_pagemap(table.fileno(), size, 4 * size).tolist() == list(
            range(2 * parts, 3 * parts)
        )
