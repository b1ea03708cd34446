"""Finding a guest kernel, and unpacking it to the plain file that both VMMs boot."""

import lzma
import os
import re
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import lz4.block
import zstandard

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import InvalidInput, MissingDependency
from aenv_cli.runtime.boot.packages import (
    apt_options,
    at_hand,
    cached,
    for_architecture,
    run_tool,
    unpack_packages,
)

_HINT = "run `sudo apt-get update`, or set AENV_KERNEL to a vmlinuz file or an unpacked kernel package"
_FOREIGN_HINT = "run `sudo apt-get update`, or set AENV_FOREIGN_KERNEL to an unpacked kernel package"
# Where a plain kernel or module has its mark. An x86 kernel is an ELF file, and an ARM64 one an Image.
_ELF, _ARM64_IMAGE = (0, b"\x7fELF"), (0x38, b"ARM\x64")
_PLAIN_KERNELS = {Architecture.AMD64: _ELF, Architecture.ARM64: _ARM64_IMAGE}
_LZ4_LEGACY = b"\x02\x21\x4c\x18"
_LZ4_LEGACY_BLOCK = 8 << 20
# Debian's cloud kernel, then Ubuntu's generic one, which keeps its modules in a second package.
_PACKAGES = (
    r"linux-image-(\d+\.\d+\.\d+[^-]*(-\d+)?-cloud-{architecture})-unsigned",
    r"linux-image-unsigned-(\d+\.\d+\.\d+-\d+-generic)",
)
# Long-term series, the best first: Debian 13's, Ubuntu 24.04's and Debian 12's.
_SERIES = ((6, 12), (6, 8), (6, 1))


@dataclass(frozen=True)
class Kernel:
    image: Path
    # None for a kernel that has all of its drivers built in.
    modules: Path | None
    architecture: Architecture = HOST


def find_kernel(setting: str = "", architecture: Architecture = HOST, *, download: bool = True) -> Kernel:
    """Take the configured kernel, else the one installed with aenv, else the distribution's."""
    name, hint = for_architecture("kernel", architecture), _HINT if architecture == HOST else _FOREIGN_HINT

    def fetch(folder: Path) -> None:
        with apt_options(architecture, hint=hint) as options:
            offered = run_tool(["apt-cache", *options, "pkgnames", "linux-image-"], hint=hint).split()
            unpack_packages(choose_packages(offered, architecture), folder, hint=hint, options=options)

    path = Path(setting).expanduser() if setting else at_hand(name)
    if not path and not download:
        raise MissingDependency("no guest kernel has been downloaded yet", hint="run `aenv doctor --fix`")
    return _kernel_at(path or cached(name, fetch), architecture, hint)


def choose_packages(names: Sequence[str], architecture: Architecture = HOST) -> list[str]:
    """Take the last update of a known series, else of the oldest, which a release keeps maintained."""
    for pattern in (one.format(architecture=architecture) for one in _PACKAGES):
        if matches := [match for name in names if (match := re.fullmatch(pattern, name))]:
            # In ascending order, so that each series ends up with its last update.
            matches.sort(key=lambda match: _version(match[1]))
            updates = {tuple(_version(match[1])[:2]): match for match in matches}
            best = updates[next((series for series in _SERIES if series in updates), min(updates))]
            return [best[0], *([f"linux-modules-{best[1]}"] if best[1].endswith("generic") else [])]
    raise MissingDependency("the package lists hold no kernel for guests", hint=_HINT)


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def _kernel_at(path: Path, architecture: Architecture, hint: str) -> Kernel:
    if path.is_dir():
        path = max(path.glob("boot/vmlinu[xz]-*"), key=lambda item: _version(item.name), default=path)
    if not path.is_file():
        raise MissingDependency(f"there is no guest kernel at {path}", hint=hint)
    if not os.access(path, os.R_OK):
        hint = f"run `sudo chmod a+r {path}`, or set AENV_KERNEL to a copy"
        raise MissingDependency(f"you may not read the guest kernel {path}", hint=hint)
    release = path.name.partition("-")[2]
    folders = [path.parent.parent / prefix / release for prefix in ("lib/modules", "usr/lib/modules")]
    modules = next((folder for folder in folders if release and folder.is_dir()), None)
    return Kernel(path, modules, architecture)


def unpack_kernel(image: bytes, name: str, architecture: Architecture = HOST) -> bytes:
    if image[0x202:0x206] == b"HdrS":  # A bzImage.
        offset, length = struct.unpack_from("<II", image, 0x248)
        image = image[(image[0x1F1] + 1) * 512 + offset :][:length]
    elif image[4:8] == b"zimg":  # EFI's self-unpacking image.
        offset, length = struct.unpack_from("<II", image, 8)
        image = image[offset:][:length]
    image = _decompressed(image, name)
    if not _has_mark(image, _PLAIN_KERNELS[architecture]):
        message = f"{name} is no kernel for {architecture.platform}, plain or in zstd, xz, gzip or LZ4"
        raise InvalidInput(message, hint=_HINT if architecture == HOST else _FOREIGN_HINT)
    return image


def decompress(data: bytes, name: str) -> bytes:
    """Unpack a module."""
    if not _has_mark(data := _decompressed(data, name), _ELF):
        raise InvalidInput(f"{name} is not compressed with zstd, xz, gzip or LZ4", hint=_HINT)
    return data


def _has_mark(data: bytes, mark: tuple[int, bytes]) -> bool:
    return data.startswith(mark[1], mark[0])


def _decompressed(data: bytes, name: str) -> bytes:
    """Kernels end with their plain size, which these readers all leave alone."""
    try:
        if data.startswith(zstandard.FRAME_HEADER):
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        elif data.startswith(b"\xfd7zXZ"):
            data = lzma.LZMADecompressor().decompress(data)
        elif data.startswith(b"\x1f\x8b"):
            data = zlib.decompressobj(wbits=31).decompress(data)
        elif data.startswith(_LZ4_LEGACY):
            data = _lz4_legacy(data)
    except (zstandard.ZstdError, lzma.LZMAError, zlib.error, lz4.block.LZ4BlockError) as error:
        raise InvalidInput(f"{name} is damaged: {error}", hint=_HINT) from None
    return data


def _lz4_legacy(data: bytes) -> bytes:
    blocks, position = [], len(_LZ4_LEGACY)
    while position + 4 < len(data):
        end = position + 4 + int.from_bytes(data[position : position + 4], "little")
        blocks.append(lz4.block.decompress(data[position + 4 : end], uncompressed_size=_LZ4_LEGACY_BLOCK))
        position = end
    return b"".join(blocks)
