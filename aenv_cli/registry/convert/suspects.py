"""Which inodes may differ between two disks, judged by the blocks that their unshared layers hold."""

import stat
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aenv_cli.overlaybd import Chain
from aenv_cli.overlaybd.index import ints
from aenv_cli.registry.convert.ext4 import GROUP_INODES_UNUSED, Reader
from aenv_cli.registry.convert.inode import HAS_EXTENTS, INLINE_EXTENTS, Inode

_UNWRITTEN_EXTENT = 32768


class Touched:
    """The blocks in which two disks may differ. All others come from layers that both have."""

    def __init__(self, a: Chain, b: Chain, more: Iterable[tuple[int, int]], block_size: int) -> None:
        shared = 0
        for one, other in zip(a.layers, b.layers, strict=False):
            if not one.uuid or one.uuid != other.uuid:
                break
            shared += 1
        self.has_shared_layers = shared > 0
        indexes = [layer.index for chain in (a, b) for layer in chain.layers[shared:]]
        # The range that begins before the disk gives each search something to find.
        offsets, lengths = ints([(-block_size, 0), *more]).T
        starts = np.concatenate([offsets, *(index.starts for index in indexes)]) // block_size
        ends = -(-np.concatenate([offsets + lengths, *(index.ends for index in indexes)]) // block_size)
        order = np.argsort(starts)
        self._starts, self._reach = starts[order], np.maximum.accumulate(ends[order])

    def overlaps(self, starts: ArrayLike, counts: ArrayLike) -> NDArray[np.bool_]:
        first, count = ints(starts), ints(counts)
        return (count > 0) & (self._reach[np.searchsorted(self._starts, first + count) - 1] > first)


def find_suspects(a: Reader, b: Reader, touched: Touched) -> set[int] | None:
    """Return inode numbers outside which both disks agree, or None where any inode may differ."""
    if not touched.has_shared_layers or _geometry(a) != _geometry(b):
        return None
    suspects: set[int] = set()
    for group in range(max(fs.handle.group_desc_count for fs in (a, b))):
        count = max(_used_inodes(a, group), _used_inodes(b, group))
        if not count:
            continue
        old, new = _table(a, group, count), _table(b, group, count)
        first = group * b.superblock.inodes_per_group + 1
        direct, indirect = _data_is_touched(new, touched)
        changed = (old != new).any(axis=1) | direct
        suspects.update((np.flatnonzero(changed) + first).tolist())
        for number in (np.flatnonzero(indirect & ~changed) + first).tolist():
            if _tree_is_touched(a, b, number, touched):
                suspects.add(number)
    return suspects


def _geometry(fs: Reader) -> tuple[int, int, int]:
    return fs.block_size, fs.superblock.inodes_per_group, fs.superblock.inode_bytes


def _used_inodes(fs: Reader, group: int) -> int:
    if group >= fs.handle.group_desc_count or fs.lib.bg_flags(fs.fs, group) & GROUP_INODES_UNUSED:
        return 0
    return max(0, int(fs.superblock.inodes_per_group - fs.lib.bg_itable_unused(fs.fs, group)))


def _table(fs: Reader, group: int, count: int) -> NDArray[np.uint32]:
    """Return a group's first inodes, each as a row of words."""
    length, raw = count * fs.superblock.inode_bytes, b""
    if group < fs.handle.group_desc_count:
        raw = fs.device.disk.read_at(fs.lib.inode_table_loc(fs.fs, group) * fs.block_size, length)
    return np.frombuffer(raw.ljust(length, b"\0"), dtype="<u4").reshape(count, -1)


def _data_is_touched(
    table: NDArray[np.uint32], touched: Touched
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Tell which inodes point at touched blocks, and which keep their map outside the inode."""

    def word(offset: int) -> NDArray[np.int64]:
        return table[:, offset // 4].astype(np.int64)

    kind = word(Inode.mode.offset) & 0xF000
    has_blocks = (word(Inode.sectors.offset) > 0) & (
        (kind == stat.S_IFREG) | (kind == stat.S_IFDIR) | (kind == stat.S_IFLNK)
    )
    header = Inode.map.offset
    is_flat = has_blocks & (word(Inode.flags.offset) & HAS_EXTENTS > 0) & (word(header + 4) >> 16 == 0)
    xattr_block = word(Inode.xattr_block_high.offset) >> 16 << 32 | word(Inode.xattr_block.offset)
    direct = touched.overlaps(xattr_block, xattr_block > 0)
    for slot in range(INLINE_EXTENTS):
        middle, low = word(header + 12 * slot + 16), word(header + 12 * slot + 20)
        blocks = middle & 0xFFFF
        is_used = is_flat & (word(header) >> 16 > slot) & (blocks <= _UNWRITTEN_EXTENT)
        direct |= touched.overlaps(middle >> 16 << 32 | low, blocks * is_used)
    return direct, has_blocks & ~is_flat


def _tree_is_touched(a: Reader, b: Reader, number: int, touched: Touched) -> bool:
    runs = b.runs(number)
    if runs is None or runs != a.runs(number):
        return True
    return bool(touched.overlaps([run.physical for run in runs], [run.blocks for run in runs]).any())
