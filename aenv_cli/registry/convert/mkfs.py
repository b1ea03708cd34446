"""Making and growing a file system: e2fsprogs works on a sparse image, and its changes become a layer."""

import errno
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from aenv_cli.errors import AenvError, MissingDependency
from aenv_cli.overlaybd import WritableLayer
from aenv_cli.overlaybd.index import ints
from aenv_cli.registry.convert.device import BLOCK, ZERO_BLOCK
from aenv_cli.registry.convert.ext4 import GROUP_INODES_UNUSED
from aenv_cli.registry.convert.folders import open_scratch
from aenv_cli.registry.convert.inode import INODE_BYTES, ROOT
from aenv_cli.registry.convert.libext2fs import E2FSPROGS_HINT
from aenv_cli.registry.convert.unpack import Tree
from aenv_cli.registry.convert.writer import Writer

# Listed in full, so that no host's defaults come in. With meta_bg a disk grows without moving a block.
_FEATURES = (
    "none,has_journal,ext_attr,dir_index,filetype,meta_bg,extent,64bit,flex_bg,"
    "sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum"
)
_BYTES_PER_INODE = 8192
# Each block of the journal that a guest ever wrote stays in its chain, so it is kept small.
_JOURNAL_MB_RANGE = (4, 64)
_GROUP_TABLE_ZEROED = 0x4
_CHUNK_BYTES = 1 << 20
_IMAGE = Path("disk.img")
_TOOL_SETTINGS = {
    "MKE2FS_CONFIG": "mke2fs.conf",
    "E2FSCK_CONFIG": os.devnull,
    "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1",
    "EXT2FS_NO_MTAB_OK": "1",
}


def format_disk(disk: WritableLayer) -> None:
    disk.lower.export(_IMAGE)
    Path(_TOOL_SETTINGS["MKE2FS_CONFIG"]).write_text("[fs_types]\next4 = {\n}\ndefault = {\n}\n")
    journal_mb = min(max(disk.size >> 26, _JOURNAL_MB_RANGE[0]), _JOURNAL_MB_RANGE[1])
    layout = f"-b {BLOCK} -I {INODE_BYTES} -i {_BYTES_PER_INODE} -m 0 -J size={journal_mb} -O {_FEATURES}"
    lazily = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,root_owner=0:0"
    _run("mke2fs", "-q", "-F", "-t", "ext4", "-T", "default", *layout.split(), "-E", lazily)
    absorb_image(disk, _IMAGE)
    with Writer(disk) as fs:
        _zero_inode_tables(fs, disk)
        # The root holds what the image has and no more. e2fsck makes the folder when it needs it.
        tree = Tree(fs, open_scratch(":memory:"))
        tree.white_out([], b"lost+found")
        tree.write()
        root = fs.inode(ROOT)
        root.set_times(modified_ns=0, accessed_ns=0)
        fs.write_inode(ROOT, root)
        fs.commit()


def grow(disk: WritableLayer) -> None:
    """The image holds all data, not just metadata: resize2fs may move blocks of another tool's layout."""
    disk.lower.export(_IMAGE)
    # This replays the journal of a disk that was mounted, and checks only one that is marked as damaged.
    _run("e2fsck", "-p", tolerated_status=1)
    _run("resize2fs", "-f")
    absorb_image(disk, _IMAGE)
    with Writer(disk) as fs:
        _zero_inode_tables(fs, disk)
        fs.commit()


def _run(*argv: str, tolerated_status: int = 0) -> None:
    try:
        done = subprocess.run(
            [*argv, _IMAGE], env=os.environ | _TOOL_SETTINGS, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except (FileNotFoundError, PermissionError) as error:
        raise MissingDependency(f"{argv[0]} is missing", hint=E2FSPROGS_HINT) from error
    if done.returncode not in (0, tolerated_status):
        output = " ".join(done.stdout.decode(errors="replace").split())
        if os.strerror(errno.ENOSPC) in output:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        raise AenvError(f"{argv[0]} failed: {output[:300]}")


def _zero_inode_tables(fs: Writer, disk: WritableLayer) -> None:
    """Otherwise each guest's kernel would write gigabytes of zeros in the background."""
    length = fs.handle.inode_blocks_per_group * fs.block_size
    for group in range(fs.handle.group_desc_count):
        flags = fs.lib.bg_flags(fs.fs, group)
        if flags & _GROUP_TABLE_ZEROED or (disk.lower.layers and not flags & GROUP_INODES_UNUSED):
            continue
        start = fs.lib.inode_table_loc(fs.fs, group) * fs.block_size
        if disk.lower.index.within(ints([start]), ints([start + length])):
            disk.trim(start, length)
        fs.lib.bg_flags_set(fs.fs, group, _GROUP_TABLE_ZEROED)
        fs.lib.group_desc_csum_set(fs.fs, group)


def absorb_image(disk: WritableLayer, path: Path) -> None:
    """Make the disk equal to the image, by writing only the blocks that differ."""
    with path.open("rb", buffering=0) as image:
        # A tool may have punched a hole where the disk has data, so the ranges of both count.
        done = 0
        for start, length in sorted((*disk.lower.extents(), *_data_ranges(image.fileno()))):
            end = start + length + -(start + length) % BLOCK
            for offset in range(max(start - start % BLOCK, done), end, _CHUNK_BYTES):
                old = disk.read_at(offset, min(_CHUNK_BYTES, end - offset))
                new = os.pread(image.fileno(), len(old), offset).ljust(len(old), b"\0")
                if new != old:
                    _write_differences(disk, offset, old, new)
            done = max(done, end)


def _write_differences(disk: WritableLayer, offset: int, old: bytes, new: bytes) -> None:
    for at in range(0, len(new), BLOCK):
        block = new[at : at + BLOCK]
        if block == old[at : at + BLOCK]:
            continue
        if block == ZERO_BLOCK:
            disk.trim(offset + at, BLOCK)
        else:
            disk.write_at(offset + at, block)


def _data_ranges(fd: int) -> Iterator[tuple[int, int]]:
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end - start
