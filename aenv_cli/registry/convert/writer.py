"""Allocating and freeing the inodes and blocks of an ext4 file system."""

import ctypes
import stat
from collections.abc import Iterable, Mapping
from ctypes import byref, c_uint32, c_uint64

from aenv_cli.errors import Unsupported
from aenv_cli.registry.convert.device import BLOCK, Disk
from aenv_cli.registry.convert.ext4 import Reader
from aenv_cli.registry.convert.inode import INLINE_EXTENTS, INODE_BYTES, ROOT, Inode, Run
from aenv_cli.registry.convert.libext2fs import Extent, check

_OPEN_WRITABLE = 0x1
_DIRTY = 0x4
_EXTENT_LAST_LEAF = 0x2
_INSERT_AFTER = 0x1
_MAP_SET = 0x2
_MAX_EXTENT_BLOCKS = 32768
_TO_THE_END = (1 << 64) - 1

_COMPAT_NEEDED = 0x8 | 0x20  # ext_attr, dir_index
_INCOMPAT_NEEDED = 0x2 | 0x40  # filetype, extent
_INCOMPAT_REFUSED = 0x4 | 0x8000 | 0x10000 | 0x20000  # needs_recovery, inline_data, encrypt, casefold
_RO_COMPAT_REFUSED = 0x100 | 0x200 | 0x4000  # quota, bigalloc, shared_blocks


class Writer(Reader):
    """Nothing is sure to reach the disk before `commit`."""

    _open_flags = Reader._open_flags | _OPEN_WRITABLE

    def __init__(self, disk: Disk) -> None:
        super().__init__(disk)
        self.lib.read_bitmaps(self.fs)
        # Both only move forward: files lie in the archive's order, and no search starts over.
        self._last_inode = ROOT
        self._next_block = 0

    def require_known_layout(self) -> None:
        """Refuse a file system, made by another tool, to which we could not add files correctly."""
        features = self.superblock
        if (
            (self.block_size, features.inode_bytes) != (BLOCK, INODE_BYTES)
            or features.compat & _COMPAT_NEEDED != _COMPAT_NEEDED
            or features.incompat & (_INCOMPAT_NEEDED | _INCOMPAT_REFUSED) != _INCOMPAT_NEEDED
            or features.ro_compat & _RO_COMPAT_REFUSED
        ):
            raise Unsupported(
                "the file system below it has ext4 features that aenv cannot write",
                hint="convert all layers of the image with one tool",
            )

    def commit(self) -> None:
        self.handle.flags |= _DIRTY
        self.lib.close2(self.fs, 0)
        self.fs.value = None
        self.device.flush()

    @property
    def free_bytes(self) -> int:
        return int(self.lib.free_blocks_count(self.handle.super)) * BLOCK

    def write_inode(self, number: int, inode: Inode) -> None:
        self.lib.write_inode_full(self.fs, number, byref(inode), INODE_BYTES)

    def new_inode(self, kind: int) -> int:
        number = c_uint32()
        self.lib.new_inode(self.fs, self._last_inode, kind, None, byref(number))
        self.lib.inode_alloc_stats2(self.fs, number, +1, kind == stat.S_IFDIR)
        self._last_inode = number.value
        return number.value

    def free_inode(self, number: int, inode: Inode) -> None:
        self.free_blocks(number, inode)
        self.lib.free_ext_attr(self.fs, number, byref(inode))
        self.write_inode(number, Inode())
        self.lib.inode_alloc_stats2(self.fs, number, -1, inode.kind == stat.S_IFDIR)

    def free_blocks(self, number: int, inode: Inode) -> None:
        if self.lib.inode_has_valid_blocks2(self.fs, byref(inode)):
            self.lib.punch(self.fs, number, byref(inode), None, 0, _TO_THE_END)

    def allocate(self, runs: list[Run], logical: int, blocks: int) -> tuple[int, int]:
        """Add up to `blocks` consecutive blocks to a file's `runs`. Return the first and their count."""
        start, length = c_uint64(), c_uint64()
        self.lib.new_range(self.fs, 0, self._next_block, blocks, None, byref(start), byref(length))
        first, count = start.value, min(length.value, blocks)
        self.lib.block_alloc_stats_range(self.fs, first, count, +1)
        self._next_block = first + count
        if runs:
            last = runs[-1]
            adjoins = (last.logical + last.blocks, last.physical + last.blocks) == (logical, first)
            if adjoins and last.blocks + count <= _MAX_EXTENT_BLOCKS:
                runs[-1] = last._replace(blocks=last.blocks + count)
                return first, count
        runs.append(Run(logical, first, count))
        return first, count

    def write_content(self, pieces: Iterable[tuple[int, bytes]]) -> list[Run]:
        """Store pieces of a file, each a block number and whole blocks, in ascending order."""
        runs: list[Run] = []
        for logical, data in pieces:
            while data:
                first, count = self.allocate(runs, logical, len(data) // BLOCK)
                self.device.write_data(first, data[: count * BLOCK])
                logical, data = logical + count, data[count * BLOCK :]
        return runs

    def write_inode_with_runs(self, number: int, inode: Inode, runs: list[Run]) -> None:
        """Write an inode that has no data blocks so far. The caller's copy is stale afterwards."""
        inode.set_extents(runs[:INLINE_EXTENTS])
        self.lib.iblk_add_blocks(self.fs, byref(inode), sum(run.blocks for run in runs))
        self.write_inode(number, inode)
        if len(runs) > INLINE_EXTENTS:
            with self._extent_tree(number) as tree:
                for run in runs[INLINE_EXTENTS:]:
                    check(self.lib.extent_get(tree, _EXTENT_LAST_LEAF, byref(Extent())))
                    extent = Extent(run.physical, run.logical, run.blocks)
                    self.lib.extent_insert(tree, _INSERT_AFTER, byref(extent))
                    self.lib.extent_fix_parents(tree)

    def append_runs(self, number: int, inode: Inode, runs: list[Run]) -> None:
        """Write an inode, with more blocks after those that it has. The caller's copy is stale afterwards."""
        self.lib.iblk_add_blocks(self.fs, byref(inode), sum(run.blocks for run in runs))
        self.write_inode(number, inode)
        for run in runs:
            for rank in range(run.blocks):
                physical = byref(c_uint64(run.physical + rank))
                self.lib.bmap2(self.fs, number, None, None, _MAP_SET, run.logical + rank, None, physical)

    def read_folder_block(self, number: int, block: int) -> bytes:
        data = ctypes.create_string_buffer(BLOCK)
        self.lib.read_dir_block4(self.fs, block, data, 0, number)
        return data.raw

    def write_folder_block(self, number: int, block: int, data: bytes) -> None:
        self.lib.write_dir_block4(self.fs, block, ctypes.create_string_buffer(data, BLOCK), 0, number)

    def name_hash(self, name: bytes) -> int:
        result, features = c_uint32(), self.superblock
        self.lib.dirhash(features.hash_version, name, len(name), features.hash_seed, byref(result), None)
        return result.value

    def add_xattrs(self, number: int, xattrs: Mapping[bytes, bytes]) -> None:
        if xattrs:
            with self._xattr_set(number) as handle:
                for name, value in xattrs.items():
                    self.lib.xattr_set(handle, name, value, len(value))

    def clear_xattrs(self, number: int, inode: Inode) -> None:
        """Drop them from `inode`, which the caller then writes."""
        self.lib.free_ext_attr(self.fs, number, byref(inode))
        ctypes.memset(inode.xattrs, 0, len(inode.xattrs))
