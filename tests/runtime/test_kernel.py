import gzip
import lzma
import struct

import lz4.block
import pytest
import zstandard

from aenv_cli.errors import InvalidInput, MissingDependency
from aenv_cli.runtime.boot import find_kernel
from aenv_cli.runtime.boot.kernel import unpack_kernel

ELF = b"\x7fELF" + bytes(range(256)) * 50


def lz4_legacy(data):
    block = lz4.block.compress(data, store_size=False)
    return b"\x02\x21\x4c\x18" + struct.pack("<I", len(block)) + block


def bzimage(payload):
    payload += struct.pack("<I", len(ELF))
    setup = bytearray(1024)
    setup[0x1F1], setup[0x202:0x206] = 1, b"HdrS"
    struct.pack_into("<II", setup, 0x248, 16, len(payload))
    return bytes(setup) + bytes(16) + payload + b"decompressor"


@pytest.mark.parametrize("compress", [zstandard.compress, lzma.compress, gzip.compress, lz4_legacy])
def test_every_compression_unpacks(compress):
    assert unpack_kernel(bzimage(compress(ELF)), "vmlinuz") == ELF


@pytest.mark.parametrize("image", [b"not a kernel", bzimage(b"BZh9"), bzimage(b"\x1f\x8b" + bytes(40))])
def test_anything_else_is_refused_by_name(image):
    with pytest.raises(InvalidInput, match=r"^vmlinuz "):
        unpack_kernel(image, "vmlinuz")


def test_unpacked_package_gives_its_newest_kernel_and_that_one_s_modules(tmp_path):
    with pytest.raises(MissingDependency, match="no guest kernel"):
        find_kernel(str(tmp_path))
    (tmp_path / "boot").mkdir()
    for release in ("6.8.0-9-generic", "6.8.0-10-generic"):
        (tmp_path / "boot" / f"vmlinuz-{release}").touch()
        (tmp_path / "usr/lib/modules" / release).mkdir(parents=True)
    kernel = find_kernel(str(tmp_path))
    assert (kernel.image.name, kernel.modules.name) == ("vmlinuz-6.8.0-10-generic", "6.8.0-10-generic")
