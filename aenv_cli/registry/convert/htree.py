"""Writing a folder's blocks in one pass, with ext4's hash index if there are several.

`ext2fs_link` scans the whole folder for each entry and builds no index.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from aenv_cli.errors import LimitExceeded
from aenv_cli.registry.convert.device import BLOCK
from aenv_cli.registry.convert.inode import INDEXED, Run
from aenv_cli.registry.convert.limits import MAX_HARD_LINKS
from aenv_cli.registry.convert.writer import Writer

FOLDER_TYPE = 2
_DOTS_BYTES = 24
_LEAF_TAIL = struct.pack("<IHBBI", 0, 12, 0, 0xDE, 0)
_INDEX_TAIL_BYTES = 8


class Dirent(NamedTuple):
    hash: int
    name: bytes
    inode: int
    file_type: int

    @property
    def size(self) -> int:
        return (8 + len(self.name) + 3) & ~3


def write_folder(fs: Writer, number: int, parent: int, entries: Iterable[Dirent], subfolders: int) -> None:
    """Replace a folder's blocks. The entries come in the order of their hashes."""
    inode = fs.inode(number)
    fs.free_blocks(number, inode)
    blocks = _Blocks(fs, number)
    dots = [Dirent(0, b".", number, FOLDER_TYPE), Dirent(0, b"..", parent, FOLDER_TYPE)]
    leaves = _fill_leaves(entries, blocks.leaf_room - _DOTS_BYTES)
    first, second = next(leaves), next(leaves, None)
    if second is None:
        blocks.append(blocks.leaf(dots + first))
        inode.flags &= ~INDEXED
    else:
        blocks.write_indexed(dots, chain((first, second), leaves))
        inode.flags |= INDEXED
    inode.size = blocks.count * BLOCK
    # One link stands for "too many to count".
    inode.links = 2 + subfolders if 2 + subfolders <= MAX_HARD_LINKS else 1
    fs.write_inode_with_runs(number, inode, blocks.runs)


def _fill_leaves(entries: Iterable[Dirent], room: int) -> Iterator[list[Dirent]]:
    leaf: list[Dirent] = []
    used = 0
    for entry in entries:
        if used + entry.size > room:
            yield leaf
            leaf, used = [], 0
        leaf.append(entry)
        used += entry.size
    yield leaf


def _pack(entries: Sequence[Dirent], room: int) -> bytes:
    """The last entry's record takes the rest of the room."""
    packed = bytearray()
    for entry in entries:
        record = room - len(packed) if entry is entries[-1] else entry.size
        header = struct.pack("<IHBB", entry.inode, record, len(entry.name), entry.file_type)
        packed += (header + entry.name).ljust(record, b"\0")
    return bytes(packed)


class _Blocks:
    def __init__(self, fs: Writer, number: int) -> None:
        self._fs, self._number = fs, number
        self._tail = _LEAF_TAIL if fs.superblock.has_checksums else b""
        self._index_room = BLOCK - (_INDEX_TAIL_BYTES if self._tail else 0)
        self.leaf_room = BLOCK - len(self._tail)
        self.runs: list[Run] = []
        self.count = 0

    def leaf(self, entries: Sequence[Dirent]) -> bytes:
        return _pack(entries, self.leaf_room) + self._tail

    def append(self, data: bytes) -> int:
        """Add a block, and return its number within the folder."""
        self._fs.write_folder_block(self._number, self._reserve(), data)
        return self.count - 1

    def write_indexed(self, dots: list[Dirent], leaves: Iterable[list[Dirent]]) -> None:
        root = self._reserve()
        index, last_hash = [], None
        for leaf in leaves:
            # The low bit tells a lookup that names with this hash are in the block before too.
            index.append((leaf[0].hash | (leaf[0].hash == last_hash), self.append(self.leaf(leaf))))
            last_hash = leaf[-1].hash

        root_slots = self._slots(_DOTS_BYTES + 8)
        depth = int(len(index) > root_slots)
        if depth:
            header = struct.pack("<IHBB", 0, BLOCK, 0, 0)
            slots = self._slots(len(header))
            nodes = (index[at : at + slots] for at in range(0, len(index), slots))
            index = [(node[0][0], self.append(self._index_block(header, node))) for node in nodes]
        if len(index) > root_slots:
            raise LimitExceeded("a folder's list of names passes ext4's limit of 1 GB")
        info = struct.pack("<IBBBB", 0, self._fs.superblock.stored_hash_version, 8, depth, 0)
        header = _pack(dots, BLOCK)[:_DOTS_BYTES] + info
        self._fs.write_folder_block(self._number, root, self._index_block(header, index))

    def _reserve(self) -> int:
        self.count += 1
        return self._fs.allocate(self.runs, self.count - 1, 1)[0]

    def _slots(self, header_bytes: int) -> int:
        return (self._index_room - header_bytes) // 8

    def _index_block(self, header: bytes, index: Sequence[tuple[int, int]]) -> bytes:
        # The first slot needs no hash: the capacity and the count take its place.
        first = struct.pack("<HHI", self._slots(len(header)), len(index), index[0][1])
        return header + first + b"".join(struct.pack("<II", *slot) for slot in index[1:])
