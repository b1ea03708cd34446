"""The pair of files that a VMM boots: a plain kernel, and an initramfs with the agent and modules."""

import hashlib
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import aenv_cli
from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import MissingDependency
from aenv_cli.runtime.boot import modules
from aenv_cli.runtime.boot.kernel import Kernel, decompress, unpack_kernel
from aenv_cli.runtime.boot.packages import cached


@dataclass(frozen=True)
class BootImage:
    kernel: Path
    initramfs: Path


def agent_path(architecture: Architecture = HOST) -> Path:
    return Path(aenv_cli.__file__).parent / "bin" / f"aenv-agent-{architecture.traits.machine}"


def prepare_boot_image(kernel: Kernel, transport: str) -> BootImage:
    """Make the files for a kernel and the agent's transport ("serial" or "vsock"), or find them cached."""
    program = _read_agent(kernel.architecture)
    status = kernel.image.stat()
    key = _key(f"{kernel.image.name} {status.st_size} {status.st_mtime_ns} {kernel.architecture}".encode())

    def write_kernel(folder: Path) -> None:
        plain = unpack_kernel(kernel.image.read_bytes(), str(kernel.image), kernel.architecture)
        _write_public(folder / "vmlinux", plain)

    def write_modules(folder: Path) -> None:
        (folder / "modules.cpio").write_bytes(b"".join(_module_entries(kernel, transport)))

    def write_initramfs(folder: Path) -> None:
        entries = [
            (cached(f"boot/modules-{modules_key}", write_modules) / "modules.cpio").read_bytes(),
            _entry("dev", stat.S_IFDIR | 0o755),
            _entry("dev/console", stat.S_IFCHR | 0o600, device=(5, 1)),
            _entry("init", stat.S_IFREG | 0o755, program),
            _entry("TRAILER!!!", 0),
        ]
        _write_public(folder / "initramfs", b"".join(entries))

    modules_key = _key(f"{key} {transport}".encode() + Path(modules.__file__).read_bytes())
    return BootImage(
        cached(f"boot/kernel-{key}", write_kernel) / "vmlinux",
        cached(f"boot/initramfs-{_key(modules_key.encode() + program)}", write_initramfs) / "initramfs",
    )


def agent_digest(architecture: Architecture = HOST) -> str:
    """A booted guest keeps its agent, so whatever caches one must have this in its key."""
    return _key(_read_agent(architecture))


def _read_agent(architecture: Architecture) -> bytes:
    try:
        return agent_path(architecture).read_bytes()
    except FileNotFoundError:
        raise MissingDependency("this aenv lacks its guest agent", hint="install aenv with pip") from None


def _key(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _write_public(path: Path, data: bytes) -> None:
    path.write_bytes(data)
    path.chmod(0o644)  # A VMM runs as a user of its own.


def _module_entries(kernel: Kernel, transport: str) -> Iterator[bytes]:
    tree = modules.ModuleTree(kernel.modules)
    regular = stat.S_IFREG | 0o644
    yield _entry("modules", stat.S_IFDIR | 0o755)
    # Unpacked here, because an emulated guest would be slow at it on every boot.
    at_boot = tree.load_order([*modules.AT_BOOT, *modules.FOR_TRANSPORT[transport]])
    for module in at_boot:
        yield _entry(f"modules/{module.name}.ko", regular, decompress(module.path.read_bytes(), module.name))
    yield _entry("modules/boot", regular, "".join(f"/modules/{item.name}.ko\n" for item in at_boot).encode())
    index = []
    for module in tree.load_order(tree.on_demand):
        if module not in at_boot:
            yield _entry(f"modules/{module.path.name}", regular, module.path.read_bytes())
            chain = [item for item in tree.load_order([module.name]) if item not in at_boot]
            paths = " ".join(f"/modules/{item.path.name}" for item in chain)
            index += [f"{name}\t{paths}\n" for name in (module.name, *module.aliases)]
    yield _entry("modules/index", regular, "".join(index).encode())


def _entry(name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """One member of a cpio archive in the "newc" format."""
    path = name.encode() + b"\0"
    numbers = (0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(path), 0)
    head = b"070701" + b"".join(b"%08x" % number for number in numbers) + path
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)
