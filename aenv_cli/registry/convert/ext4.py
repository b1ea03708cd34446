"""Reading an ext4 file system on a Device, through libext2fs."""

import ctypes
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Self

from aenv_cli.registry.convert.device import Device, Disk, IoManager
from aenv_cli.registry.convert.inode import HAS_EXTENTS, INODE_BYTES, MAP_BYTES, Inode, Run
from aenv_cli.registry.convert.libext2fs import (
    EXTENT_NO_NEXT,
    DirentVisitor,
    Extent,
    Handle,
    XattrVisitor,
    check,
    guarded,
    library,
)

SUPERBLOCK_OFFSET = 1024
GROUP_INODES_UNUSED = 0x1
_OPEN_64_BITS = 0x20000
_OPEN_SKIP_MMP = 0x100000
_EXTENT_ROOT, _EXTENT_NEXT = 0x1, 0x9
_EXTENT_IS_LEAF, _EXTENT_IS_UNWRITTEN = 0x1, 0x2
_INLINE_DATA = 0x10000000


class Superblock:
    def __init__(self, raw: bytes) -> None:
        (self.inodes_per_group,) = struct.unpack_from("<I", raw, 0x28)
        (self.inode_bytes,) = struct.unpack_from("<H", raw, 0x58)
        self.compat, self.incompat, self.ro_compat = struct.unpack_from("<III", raw, 0x5C)
        (self.journal_inode,) = struct.unpack_from("<I", raw, 0xE0)
        self.hash_seed, hash_version = struct.unpack_from("<16sB", raw, 0xEC)
        hashes_unsigned = raw[0x160] & 0x2
        self.stored_hash_version: int = hash_version
        self.hash_version: int = hash_version + 3 if hashes_unsigned and hash_version < 3 else hash_version
        self.needs_recovery = bool(self.incompat & 0x4)
        self.has_checksums = bool(self.ro_compat & 0x400)


class Reader:
    _open_flags = _OPEN_64_BITS | _OPEN_SKIP_MMP

    def __init__(self, disk: Disk) -> None:
        self.lib = library()
        self.device = Device(disk)
        self._io = IoManager(self.device)
        self.fs = c_void_p()
        self.lib.open2(b"disk", None, self._open_flags, 0, 0, self._io.address, byref(self.fs))
        self.handle = Handle.from_address(self.fs.value or 0)
        self.block_size: int = self.handle.blocksize
        self.superblock = Superblock(ctypes.string_at(self.handle.super, 1024))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.lib.free(self.fs)

    def inode(self, number: int) -> Inode:
        inode = Inode()
        self.lib.read_inode_full(self.fs, number, byref(inode), INODE_BYTES)
        return inode

    def visit_folder(self, number: int, visit: Callable[[bytes, int, int], None]) -> None:
        """Call `visit` with the name, the inode number and the file type of each entry."""

        def on_entry(folder: int, position: int, entry: int, *_: object) -> None:
            child, _length, name_length, file_type = struct.unpack("<IHBB", ctypes.string_at(entry, 8))
            name = ctypes.string_at(entry + 8, name_length)
            if name not in (b".", b".."):
                visit(name, child, file_type)

        self.lib.dir_iterate2(self.fs, number, 0, None, DirentVisitor(guarded(on_entry)), None)

    def read(self, number: int, offset: int, length: int) -> bytes:
        file, got, buffer = c_void_p(), c_uint32(), ctypes.create_string_buffer(length)
        self.lib.file_open2(self.fs, number, None, 0, byref(file))
        try:
            self.lib.file_llseek(file, offset, 0, None)
            self.lib.file_read(file, buffer, length, byref(got))
        finally:
            self.lib.file_close(file)
        return buffer.raw[: got.value]

    def link_target(self, number: int) -> bytes:
        inode = self.inode(number)
        if inode.size < MAP_BYTES and not inode.flags & _INLINE_DATA:
            return bytes(inode.map)[: inode.size]
        return self.read(number, 0, min(inode.size, self.block_size))

    def locate(self, number: int, logical: int) -> int:
        """Return the block of the disk that holds a block of a file."""
        physical = c_uint64()
        self.lib.bmap2(self.fs, number, None, None, 0, logical, None, byref(physical))
        return physical.value

    def runs(self, number: int) -> list[Run] | None:
        """Return where a file's written data is, or None for a file that has no extent tree."""
        if not self.inode(number).flags & HAS_EXTENTS:
            return None
        runs, extent, step = [], Extent(), _EXTENT_ROOT
        with self._extent_tree(number) as tree:
            while (code := self.lib.extent_get(tree, step, byref(extent))) != EXTENT_NO_NEXT:
                check(code)
                if extent.flags & (_EXTENT_IS_LEAF | _EXTENT_IS_UNWRITTEN) == _EXTENT_IS_LEAF:
                    runs.append(Run(extent.logical, extent.physical, extent.count))
                step = _EXTENT_NEXT
        return runs

    def xattrs(self, number: int) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}

        def on_xattr(name: bytes, value: int, length: int, _: object) -> None:
            found[name] = ctypes.string_at(value, length) if length else b""

        with self._xattr_set(number) as handle:
            self.lib.xattrs_iterate(handle, XattrVisitor(guarded(on_xattr)), None)
        return found

    @contextmanager
    def _extent_tree(self, number: int) -> Iterator[c_void_p]:
        tree = c_void_p()
        self.lib.extent_open2(self.fs, number, None, byref(tree))
        try:
            yield tree
        finally:
            self.lib.extent_free(tree)

    @contextmanager
    def _xattr_set(self, number: int) -> Iterator[c_void_p]:
        handle = c_void_p()
        self.lib.xattrs_open(self.fs, number, byref(handle))
        try:
            self.lib.xattrs_read(handle)
            yield handle
        finally:
            self.lib.xattrs_close(byref(handle))
