"""The processor architectures of hosts and guests, and all that differs between them."""

import os
from dataclasses import dataclass
from enum import StrEnum

from aenv_cli.errors import InvalidInput


@dataclass(frozen=True)
class QemuBoard:
    program: str
    # Debian's and Ubuntu's.
    package: str
    # Snapshots hold the state of what these switch on, so they never change.
    machine: str
    machine_on_kvm: str
    emulated_cpu: str
    # The first release that aenv can use for emulation, which must know that CPU.
    oldest_emulator: tuple[int, int]
    # The guest's physical address of its first byte of RAM.
    ram_address: int
    # Added to the kernel's arguments under emulation. `{tsc_khz}` is the rate of the emulated counter.
    emulated_arguments: str
    # The kernel's arguments for the serial console, and for using it from the first line on.
    console: str
    early_console: str
    # Whether the guest finds devices in the opposite order of the options, unless each is given its slot.
    needs_slots: bool


@dataclass(frozen=True)
class Traits:
    # As `uname -m` and compilers name it.
    machine: str
    # What else may stand for it in a platform's name.
    aliases: tuple[str, ...]
    kernel_arguments: str
    qemu: QemuBoard
    firecracker_sha256: str
    firecracker_templates: tuple[str, ...]
    firecracker_early_console: str
    # These three are about the first entry of /proc/cpuinfo: its keys, and texts with keys in braces.
    cpu_vendor: str
    cpu_identity: str
    cpu_flags: str
    # The flags that stand for instructions or registers which a running guest has chosen to use. The others
    # name mitigations and host features, and come and go with updates that harm no snapshot.
    cpu_instructions: str
    # Whether another processor may see loads and stores in another order than the program's.
    reorders_memory: bool
    # The number of this system call, for which glibc has a function only since 2.30.
    tgkill: int
    # Ubuntu keeps the two architectures' packages apart.
    ubuntu_archive: str


class Architecture(StrEnum):
    """By the names that OCI and Debian give them."""

    AMD64 = "amd64"
    ARM64 = "arm64"

    @property
    def platform(self) -> str:
        return f"linux/{self}"

    @property
    def traits(self) -> Traits:
        return _TRAITS[self]


_TRAITS = {
    Architecture.AMD64: Traits(
        machine="x86_64",
        aliases=("x86_64", "x86-64"),
        kernel_arguments="reboot=t pci=off i8042.noaux i8042.nokbd",
        qemu=QemuBoard(
            program="qemu-system-x86_64",
            package="qemu-system-x86",
            machine="microvm,acpi=on,pit=off,pic=off,rtc=on,pcie=off,usb=off",
            machine_on_kvm="microvm,acpi=on,pit=off,pic=off,rtc=on,pcie=off,usb=off",
            # The x86-64-v2 level, which distributions and wheels need. Wider vectors are slow to emulate.
            emulated_cpu="Westmere",
            oldest_emulator=(6, 2),
            ram_address=0,
            # Calibrating an emulated clock hangs some boots, and mitigations only slow an emulated CPU.
            # Before QEMU 8.0 CMPXCHG16B can fill EFLAGS with garbage, and an interrupt just then is fatal.
            # The kernel's allocator uses it all the time, so `clearcpuid` tells it to do without.
            emulated_arguments=(
                "tsc_early_khz={tsc_khz} tsc=reliable mitigations=off no_timer_check clearcpuid=141"
            ),
            console="console=ttyS0",
            early_console="earlyprintk=ttyS0",
            needs_slots=False,
        ),
        firecracker_sha256="382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
        firecracker_templates=("C3", "T2", "T2S", "T2CL", "T2A"),
        firecracker_early_console="earlyprintk=ttyS0",
        cpu_vendor="vendor_id",
        cpu_identity="{vendor_id} family {cpu family} model {model}",
        cpu_flags="flags",
        cpu_instructions=(
            r"avx.*|amx_.*|s?sse.*|xsave.*|bmi[12]|v?aes|v?pclmulqdq|fma4?|f16c|adx|gfni|sha_ni|movbe|popcnt"
            r"|abm|hle|rtm|mpx|pku|rdpid|clwb|clflushopt|movdiri|movdir64b|serialize"
        ),
        reorders_memory=False,
        tgkill=234,
        ubuntu_archive="http://archive.ubuntu.com/ubuntu/",
    ),
    Architecture.ARM64: Traits(
        machine="aarch64",
        aliases=("aarch64",),
        kernel_arguments="pci=off",
        qemu=QemuBoard(
            program="qemu-system-aarch64",
            package="qemu-system-arm",
            machine="virt,acpi=off,its=off,gic-version=3",
            # KVM offers only the host's own kind of interrupt controller.
            machine_on_kvm="virt,acpi=off,its=off,gic-version=host",
            # ARMv8.2, as in the first common servers. Later ones sign pointers, which is slow to emulate.
            emulated_cpu="neoverse-n1",
            oldest_emulator=(7, 1),
            ram_address=1 << 30,
            emulated_arguments="mitigations=off",
            console="console=ttyAMA0",
            early_console="earlycon",
            needs_slots=True,
        ),
        firecracker_sha256="8d0e69f6d6f9a1724551f607f18504052c16c1828ee3d4d7b6e6c73380871e0e",
        firecracker_templates=("V1N1",),
        firecracker_early_console="",  # It adds the argument itself.
        cpu_vendor="CPU implementer",
        # A guest picks its workarounds by the revision, and KVM refuses to load another's.
        cpu_identity="implementer {CPU implementer} part {CPU part} variant {CPU variant} r{CPU revision}",
        cpu_flags="Features",
        cpu_instructions=r"(?!evtstrm$|cpuid$|ssbs$).*",
        reorders_memory=True,
        tgkill=131,
        ubuntu_archive="http://ports.ubuntu.com/ubuntu-ports/",
    ),
}


def architecture_named(name: str) -> Architecture | None:
    return next((one for one in Architecture if name in (one, *one.traits.aliases)), None)


def parse_platform(text: str) -> Architecture | None:
    """Read Docker's `OS/ARCHITECTURE[/VARIANT]`, or one of the first two. None leaves the choice open."""
    platform = text.strip().lower()
    if platform in ("", "linux"):
        return None
    if found := architecture_named(platform.removeprefix("linux/").partition("/")[0]):
        return found
    offered = " or ".join(one.platform for one in Architecture)
    raise InvalidInput(f"sandboxes run {offered}, not {platform}")


def default_architecture(setting: str) -> Architecture:
    return parse_platform(setting) or HOST


# On any other host the node stops at its C libraries, and a client does not use this.
HOST = architecture_named(os.uname().machine) or Architecture.AMD64
