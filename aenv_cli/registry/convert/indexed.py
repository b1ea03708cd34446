"""Looking up and changing single names in a folder that has a hash index, as Linux does.

Otherwise each layer that adds to a large folder would pay for all that the layers below put there.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Self

from aenv_cli.errors import CorruptData
from aenv_cli.registry.convert.device import BLOCK
from aenv_cli.registry.convert.htree import (
    FOLDER_TYPE,
    NODE_HEADER,
    ROOT_HEADER_BYTES,
    UNCOUNTED_LINKS,
    Blocks,
    Dirent,
    Slot,
    pack,
    starting_hash,
    stored_links,
)
from aenv_cli.registry.convert.inode import INDEXED
from aenv_cli.registry.convert.writer import Writer

# The inode of a name that is gone.
REMOVED = 0
_RECORD = struct.Struct("<IHBB")
# An empty leaf is one unused record.
_UNUSED = Dirent(0, b"", REMOVED, 0)


class IndexedFolder:
    def __init__(self, fs: Writer, number: int, blocks: Blocks, index: list[Slot], nodes: list[int]) -> None:
        self._fs, self._number, self.blocks = fs, number, blocks
        self._index, self._nodes = index, nodes

    @classmethod
    def open(cls, fs: Writer, number: int) -> Self | None:
        """Return None for a folder that has no index, or a kind that `write_folder` does not make."""
        inode = fs.inode(number)
        if not inode.flags & INDEXED or not (runs := fs.runs(number)):
            return None
        if [0, *accumulate(run.blocks for run in runs)] != [*(r.logical for r in runs), inode.size // BLOCK]:
            return None
        blocks = Blocks(fs, number, (run.physical + rank for run in runs for rank in range(run.blocks)))
        root = blocks.read(0)
        hash_version, _, depth, _ = root[ROOT_HEADER_BYTES - 4 : ROOT_HEADER_BYTES]
        if hash_version != fs.superblock.stored_hash_version or depth > 1:
            return None
        index = _slots(root[ROOT_HEADER_BYTES:], 0)
        nodes = index if depth else []
        if nodes:
            index = [s for least, node in nodes for s in _slots(blocks.read(node)[len(NODE_HEADER) :], least)]
        return cls(fs, number, blocks, index, [node for _, node in nodes])

    def find(self, name_hash: int, name: bytes) -> Dirent | None:
        return self._locate(name_hash, name)[2]

    def change(self, entries: Iterable[Dirent], *, parent: int) -> None:
        """Add, replace or remove each entry. The folder must be opened anew afterwards."""
        subfolders = 0
        for entry in entries:
            slot, leaf, old = self._locate(entry.hash, entry.name)
            new = None if entry.inode == REMOVED else entry
            if old != new:
                subfolders += _is_folder(new) - _is_folder(old)
                if old or not self._append(slot, leaf, entry):
                    kept = [other for other in self._entries(leaf) if other.name != entry.name]
                    self._refill(slot, [*kept, new] if new else kept)
        self.blocks.write_index(parent, self._index, self._nodes)
        inode = self._fs.inode(self._number)
        inode.size = self.blocks.count * BLOCK
        if inode.links != UNCOUNTED_LINKS:
            inode.links = stored_links(inode.links + subfolders)
        self._fs.append_runs(self._number, inode, self.blocks.runs)

    def _locate(self, name_hash: int, name: bytes) -> tuple[int, bytes, Dirent | None]:
        """Return the slot and the leaf that hold a name or should, and its entry."""
        slot = bisect_right(self._index, name_hash, key=lambda slot: slot[0]) - 1
        while True:
            leaf = self.blocks.read(self._index[slot][1])
            if name in leaf:
                for entry in self._entries(leaf):
                    if entry.name == name:
                        return slot, leaf, entry._replace(hash=name_hash)
            if slot + 1 == len(self._index) or self._index[slot + 1][0] != name_hash | 1:
                return slot, leaf, None
            slot += 1

    def _append(self, slot: int, leaf: bytes, entry: Dirent) -> bool:
        """Put an entry after the leaf's last, if there is room."""
        *_, at = self._records(leaf)
        last = _entry_at(leaf, at)
        end, ending = self.blocks.leaf_room, [entry] if last.inode == REMOVED else [last, entry]
        if fits := sum(one.size for one in ending) <= end - at:
            self.blocks.write(self._index[slot][1], leaf[:at] + pack(ending, end - at) + leaf[end:])
        return fits

    def _refill(self, slot: int, entries: list[Dirent]) -> None:
        size = sum(entry.size for entry in entries)
        if size > self.blocks.leaf_room:
            entries = sorted(entry._replace(hash=self._fs.name_hash(entry.name)) for entry in entries)
            half = bisect_right(list(accumulate(entry.size for entry in entries)), size // 2)
            entries, moved = entries[:half], entries[half:]
            self._index.insert(
                slot + 1, (starting_hash(moved, entries[-1].hash), self.blocks.add_leaf(moved))
            )
        self.blocks.write(self._index[slot][1], self.blocks.leaf(entries or [_UNUSED]))

    def _entries(self, leaf: bytes) -> list[Dirent]:
        """Their hashes are left out, since only a split needs them."""
        return [entry for at in self._records(leaf) if (entry := _entry_at(leaf, at)).inode != REMOVED]

    def _records(self, leaf: bytes) -> Iterator[int]:
        at, end = 0, self.blocks.leaf_room
        while at < end:
            length = leaf[at + 4] | leaf[at + 5] << 8 if at + _RECORD.size <= end else 0
            if not length or not _RECORD.size + leaf[at + 6] <= length <= end - at:
                raise CorruptData("a folder's block is malformed")
            yield at
            at += length


def _entry_at(leaf: bytes, at: int) -> Dirent:
    inode, _, name_bytes, file_type = _RECORD.unpack_from(leaf, at)
    return Dirent(0, leaf[at + _RECORD.size : at + _RECORD.size + name_bytes], inode, file_type)


def _slots(table: bytes, least_hash: int) -> list[Slot]:
    _, count, first = struct.unpack_from("<HHI", table)
    return [(least_hash, first), *struct.iter_unpack("<II", table[8 : 8 * count])]


def _is_folder(entry: Dirent | None) -> bool:
    return entry is not None and entry.file_type == FOLDER_TYPE
