"""Writing a folder's blocks in one pass, with ext4's hash index if there are several.

`ext2fs_link` scans the whole folder for each entry and builds no index.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from aenv_cli.errors import CorruptData, LimitExceeded
from aenv_cli.registry.convert.device import BLOCK
from aenv_cli.registry.convert.inode import INDEXED, Run
from aenv_cli.registry.convert.limits import MAX_HARD_LINKS
from aenv_cli.registry.convert.writer import Writer

FOLDER_TYPE = 2
UNCOUNTED_LINKS = 1
NODE_HEADER = struct.pack("<IHBB", 0, BLOCK, 0, 0)
_DOTS_BYTES = 24
ROOT_HEADER_BYTES = _DOTS_BYTES + 8
_LEAF_TAIL = struct.pack("<IHBBI", 0, 12, 0, 0xDE, 0)
_INDEX_TAIL_BYTES = 8

# The least hash in a block, and the block.
Slot = tuple[int, int]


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
    blocks = Blocks(fs, number)
    leaves = _fill_leaves(entries, blocks.leaf_room - _DOTS_BYTES)
    first, second = next(leaves), next(leaves, None)
    if second is None:
        blocks.add_leaf(_dots(number, parent) + first)
        inode.flags &= ~INDEXED
    else:
        blocks.reserve()
        index, last_hash = [], None
        for leaf in chain((first, second), leaves):
            index.append((starting_hash(leaf, last_hash), blocks.add_leaf(leaf)))
            last_hash = leaf[-1].hash
        blocks.write_index(parent, index)
        inode.flags |= INDEXED
    inode.size = blocks.count * BLOCK
    inode.links = stored_links(2 + subfolders)
    fs.write_inode_with_runs(number, inode, blocks.runs)


def stored_links(links: int) -> int:
    return links if links <= MAX_HARD_LINKS else UNCOUNTED_LINKS


def starting_hash(leaf: Sequence[Dirent], hash_before: int | None) -> int:
    """The low bit tells a lookup that names with this hash are in the block before too."""
    return leaf[0].hash | (leaf[0].hash == hash_before)


def _dots(number: int, parent: int) -> list[Dirent]:
    return [Dirent(0, b".", number, FOLDER_TYPE), Dirent(0, b"..", parent, FOLDER_TYPE)]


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


def pack(entries: Sequence[Dirent], room: int) -> bytes:
    """The last entry's record takes the rest of the room."""
    packed = bytearray()
    for entry in entries:
        record = room - len(packed) if entry is entries[-1] else entry.size
        header = struct.pack("<IHBB", entry.inode, record, len(entry.name), entry.file_type)
        packed += (header + entry.name).ljust(record, b"\0")
    return bytes(packed)


class Blocks:
    """A folder's blocks, by their numbers within it. `runs` are those that its inode does not list yet."""

    def __init__(self, fs: Writer, number: int, held: Iterable[int] = ()) -> None:
        self._fs, self._number = fs, number
        self._tail = _LEAF_TAIL if fs.superblock.has_checksums else b""
        self._index_room = BLOCK - (_INDEX_TAIL_BYTES if self._tail else 0)
        self._places = list(held)
        self.leaf_room = BLOCK - len(self._tail)
        self.runs: list[Run] = []

    @property
    def count(self) -> int:
        return len(self._places)

    def reserve(self) -> int:
        self._places.append(self._fs.allocate(self.runs, self.count, 1)[0])
        return self.count - 1

    def read(self, block: int) -> bytes:
        if block >= self.count:
            raise CorruptData("a folder's index points past its end")
        return self._fs.read_folder_block(self._number, self._places[block])

    def write(self, block: int, data: bytes) -> None:
        self._fs.write_folder_block(self._number, self._places[block], data)

    def add_leaf(self, entries: Sequence[Dirent]) -> int:
        self.write(block := self.reserve(), self.leaf(entries))
        return block

    def leaf(self, entries: Sequence[Dirent]) -> bytes:
        return pack(entries, self.leaf_room) + self._tail

    def write_index(self, parent: int, index: Sequence[Slot], nodes: Sequence[int] = ()) -> None:
        """Write the root, which is block 0, and the nodes below it: `nodes`, and more as needed."""
        root_slots = self._slots(ROOT_HEADER_BYTES)
        depth = int(bool(nodes) or len(index) > root_slots)
        if depth:
            count = max(len(nodes), -(-len(index) // self._slots(len(NODE_HEADER))))
            if count > root_slots:
                raise LimitExceeded("a folder's list of names passes ext4's limit of 1 GB")
            nodes = [*nodes, *(self.reserve() for _ in range(count - len(nodes)))]
            parts = [index[len(index) * n // count : len(index) * (n + 1) // count] for n in range(count)]
            for node, part in zip(nodes, parts, strict=True):
                self.write(node, self._index_block(NODE_HEADER, part))
            index = [(part[0][0], node) for node, part in zip(nodes, parts, strict=True)]
        info = struct.pack("<IBBBB", 0, self._fs.superblock.stored_hash_version, 8, depth, 0)
        header = pack(_dots(self._number, parent), BLOCK)[:_DOTS_BYTES] + info
        self.write(0, self._index_block(header, index))

    def _slots(self, header_bytes: int) -> int:
        return (self._index_room - header_bytes) // 8

    def _index_block(self, header: bytes, index: Sequence[Slot]) -> bytes:
        # The first slot needs no hash: the capacity and the count take its place.
        first = struct.pack("<HHI", self._slots(len(header)), len(index), index[0][1])
        return header + first + b"".join(struct.pack("<II", *slot) for slot in index[1:])
