"""Replaying ext4's journal. libext2fs has no call for it, and e2fsck would need the disk as a file."""

import struct
from collections.abc import Iterator

from aenv_cli.errors import CorruptData
from aenv_cli.registry.convert.device import Disk
from aenv_cli.registry.convert.ext4 import Reader

_MAGIC = struct.pack(">I", 0xC03B3998)
_HEADER_BYTES = 12
_DESCRIPTOR, _COMMIT, _REVOKE = 1, 2, 5
_WIDE, _CHECKSUM_V2, _CHECKSUM_V3, _FAST_COMMIT = 0x2, 0x8, 0x10, 0x20
_TAG_ESCAPED, _TAG_SAME_UUID, _TAG_LAST = 0x1, 0x2, 0x8
_DEFAULT_FAST_COMMIT_BLOCKS = 256


def replay_journal(disk: Disk) -> list[tuple[int, int]]:
    """Write what committed transactions hold to its place, and return the ranges written.

    The journal itself stays marked as dirty, so the result is only good for reading.
    """
    with Reader(disk) as fs:
        if not fs.superblock.needs_recovery:
            return []
        journal, size = _Journal(fs), fs.block_size
        copies = journal.latest_copies()
        for target, (position, escaped) in copies.items():
            if (target + 1) * size > disk.size:
                raise CorruptData("the file system's journal points past the end of its disk")
            data = journal.read(position)
            disk.write_at(target * size, _MAGIC + data[len(_MAGIC) :] if escaped else data)
    return [(target * size, size) for target in copies]


class _Journal:
    """A commit block is written after all that it commits, so a disk at one instant needs no checksums."""

    def __init__(self, fs: Reader) -> None:
        self._fs = fs
        header = self.read(0)
        end, self._first, self._sequence, self._start = struct.unpack_from(">IIII", header, 0x10)
        (self._features,) = struct.unpack_from(">I", header, 0x28)
        if self._features & _FAST_COMMIT:
            end -= struct.unpack_from(">I", header, 0x54)[0] or _DEFAULT_FAST_COMMIT_BLOCKS
        self._length = end - self._first
        if not header.startswith(_MAGIC) or not 0 < self._length <= fs.device.disk.size // fs.block_size:
            raise CorruptData("the file system's journal is corrupt")

    def read(self, position: int) -> bytes:
        block = self._fs.locate(self._fs.superblock.journal_inode, position)
        return self._fs.device.disk.read_at(block * self._fs.block_size, self._fs.block_size).ljust(
            1024, b"\0"
        )

    def latest_copies(self) -> dict[int, tuple[int, bool]]:
        """Map each block of the disk to its copy's place in the journal, and whether that is escaped."""
        committed: dict[int, tuple[int, bool]] = {}
        pending: dict[int, tuple[int, bool]] = {}
        revoked: list[int] = []
        sequence = self._sequence
        steps = range(self._length if self._start else 0)
        ring = (self._first + (self._start - self._first + step) % self._length for step in steps)
        for position in ring:
            block = self.read(position)
            magic, kind, number = struct.unpack_from(">4sII", block)
            if (magic, number) != (_MAGIC, sequence):
                break
            if kind == _DESCRIPTOR:
                for (target, escaped), copy in zip(self._tags(block), ring, strict=False):
                    pending[target] = copy, escaped
            elif kind == _REVOKE:
                revoked += self._revoked(block)
            elif kind == _COMMIT:
                committed |= pending
                for target in revoked:
                    committed.pop(target, None)
                pending, revoked, sequence = {}, [], (sequence + 1) % (1 << 32)
            else:
                break
        return committed

    def _tags(self, block: bytes) -> Iterator[tuple[int, bool]]:
        is_wide = self._features & _WIDE
        size = 16 if self._features & _CHECKSUM_V3 else 12 if is_wide else 8
        size += 2 if self._features & _CHECKSUM_V2 else 0
        end = len(block) - (4 if self._features & (_CHECKSUM_V2 | _CHECKSUM_V3) else 0)
        at, flags = _HEADER_BYTES, 0
        while at + size <= end and not flags & _TAG_LAST:
            low, flags = struct.unpack_from(">I2xH", block, at)
            high = int.from_bytes(block[at + 8 : at + 12]) if is_wide else 0
            yield high << 32 | low, bool(flags & _TAG_ESCAPED)
            at += size + (0 if flags & _TAG_SAME_UUID else 16)

    def _revoked(self, block: bytes) -> list[int]:
        size = 8 if self._features & _WIDE else 4
        used = min(struct.unpack_from(">I", block, _HEADER_BYTES)[0], len(block))
        return [
            int.from_bytes(block[at : at + size]) for at in range(_HEADER_BYTES + 4, used - size + 1, size)
        ]
