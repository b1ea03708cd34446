"""Blocks of remote layers, decompressed, in a bounded folder.

A segment file holds any of 64 neighbouring blocks, in the order in which they came, after a table
that gives each one's number, length and checksum. Nothing is synced: a segment that an earlier
process wrote is checked when first used, and a block that a crash tore is fetched again.
"""

import logging
import os
import re
import shutil
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import google_crc32c

from aenv_cli.overlaybd.source import Bytes, write_all

log = logging.getLogger(__name__)

BLOCK = 32 << 10
SEGMENT_BLOCKS = 64
SEGMENT = SEGMENT_BLOCKS * BLOCK
MAX_SEGMENTS = 1 << 17
MAX_OPEN_SEGMENTS = 256
MEMORY_CACHE_BYTES = 64 << 20

# Another format gets another folder.
_FORMAT = "v1"
_TABLE_SIZE = 4096
_ENTRY = struct.Struct("<III")
_NAME = re.compile(r"([0-9a-z]+)-(\d+)")
_ASCENDING = bytes(range(256))
_AS_BITS = b"0" + b"1" * 255
# A file's modification time keeps the order of use for the next process.
_TOUCH_SECONDS = 60


class Cache(Protocol):
    """A key names one blob in lower-case letters and digits. Anything may be dropped at any time."""

    limit: int

    def has(self, key: str, block: int) -> bool: ...

    def read_into(self, key: str, offset: int, view: memoryview) -> bool:
        """Fill the view, or return False if any part of it is not cached."""

    def put(self, key: str, first_block: int, data: bytes) -> None:
        """Keep whole blocks. Only a blob's last one may be short."""

    def forget(self, is_unwanted: Callable[[str], bool]) -> None: ...


def _parts(offset: int, view: memoryview, unit: int) -> Iterator[tuple[int, int, memoryview]]:
    """Cut a view at multiples of `unit`: yield each unit's number, the offset in it, and the part."""
    while len(view):
        number, skip = divmod(offset, unit)
        yield number, skip, view[: unit - skip]
        offset, view = offset + unit - skip, view[unit - skip :]


class _Descriptor:
    """Closed with its last reference, so that an eviction cannot close it under a read."""

    fd = -1

    def __init__(self, path: str, flags: int) -> None:
        self.fd = os.open(path, os.O_RDWR | flags, 0o600)

    def __del__(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)


class _Segment:
    __slots__ = ("file", "name", "size", "slots", "touched", "writing")

    def __init__(self, name: str, size: int = 0) -> None:
        self.name = name
        self.size = size
        # For each block its slot in the file, from 1, or 0 if it is absent. None until it is checked.
        self.slots = None if size else bytearray(SEGMENT_BLOCKS)
        self.file: _Descriptor | None = None
        self.writing = 0
        self.touched = -float("inf")

    def checksum(self, block: int, data: bytes) -> int:
        return int(google_crc32c.extend(google_crc32c.value(f"{self.name}/{block}".encode()), data))


def _slot_offset(slot: int) -> int:
    return _TABLE_SIZE + (slot - 1) * BLOCK


class DiskCache:
    """Room is made before each write, by deleting the segments that were used longest ago."""

    def __init__(self, root: Path, limit: int) -> None:
        self.limit = limit
        self.size = 0
        self._folder = root / _FORMAT
        self._lock = threading.Lock()
        self._segments: OrderedDict[tuple[str, int], _Segment] = OrderedDict()
        self._open: OrderedDict[_Segment, None] = OrderedDict()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for other in root.glob("v[0-9]*"):
            if other != self._folder:
                shutil.rmtree(other, ignore_errors=True)
        found = [(entry.stat(), entry.name) for entry in os.scandir(self._folder)]
        for stat, name in sorted(found, key=lambda item: item[0].st_mtime_ns):
            if match := _NAME.fullmatch(name):
                slots = max(0, -(-(stat.st_size - _TABLE_SIZE) // BLOCK))
                self._segments[match[1], int(match[2])] = segment = _Segment(name, _slot_offset(slots + 1))
                self.size += segment.size
        self.resize(limit)

    def resize(self, limit: int) -> None:
        with self._lock:
            self.limit = limit
            self._make_room(0)

    def shrink(self, by: int) -> None:
        """Give back this many bytes, or all. The limit stays."""
        with self._lock:
            self._make_room(self.limit - max(0, self.size - by))

    def has(self, key: str, block: int) -> bool:
        segment = self._segments.get((key, block // SEGMENT_BLOCKS))
        return segment is not None and self._slots(segment)[block % SEGMENT_BLOCKS] > 0

    def read_into(self, key: str, offset: int, view: memoryview) -> bool:
        number, skip = divmod(offset, SEGMENT)
        if skip + len(view) > SEGMENT:
            return all(
                self.read_into(key, n * SEGMENT + at, part) for n, at, part in _parts(offset, view, SEGMENT)
            )
        if not (segment := self._segments.get((key, number))):
            return False
        slots = self._slots(segment)[skip // BLOCK : (skip + len(view) - 1) // BLOCK + 1]
        if 0 in slots:
            return False
        try:
            file = segment.file or self._open_file(segment)
            self._note_use((key, number), segment, file)
            if slots == _ASCENDING[slots[0] : slots[0] + len(slots)]:
                whole = os.preadv(file.fd, (view,), _slot_offset(slots[0]) + skip % BLOCK) == len(view)
            else:
                whole = all(
                    os.preadv(file.fd, (part,), _slot_offset(slot) + at) == len(part)
                    for slot, (_, at, part) in zip(slots, _parts(skip, view, BLOCK), strict=True)
                )
        except OSError:
            whole = False
        if not whole:
            self._discard((key, number), segment)
        return whole

    def held(self) -> Iterator[tuple[str, int, int]]:
        """Yield each segment's key, first block and blocks as a bit mask. An unchecked one may have any."""
        with self._lock:
            segments = list(self._segments.items())
        for (key, number), segment in segments:
            slots = segment.slots or b"\1" * SEGMENT_BLOCKS
            yield key, number * SEGMENT_BLOCKS, int(slots.translate(_AS_BITS)[::-1], 2)

    def put(self, key: str, first_block: int, data: Bytes) -> None:
        for number, skip, part in _parts(first_block * BLOCK, memoryview(data), SEGMENT):
            self._fill((key, number), {block: piece for block, _, piece in _parts(skip, part, BLOCK)})

    def forget(self, is_unwanted: Callable[[str], bool]) -> None:
        with self._lock:
            segments = list(self._segments.items())
        for place, segment in segments:
            if is_unwanted(place[0]):
                self._discard(place, segment)

    def _fill(self, place: tuple[str, int], blocks: dict[int, memoryview]) -> None:
        with self._lock:
            segment = self._segments.setdefault(place, _Segment(f"{place[0]}-{place[1]}"))
            self._segments.move_to_end(place)
            segment.writing += 1
        try:
            slots = self._slots(segment)
            new = {block: bytes(data) for block, data in blocks.items() if not slots[block]}
            if new and (reserved := self._reserve(place, segment, len(new))):
                file, first = reserved
                entries = [_ENTRY.pack(n, len(data), segment.checksum(n, data)) for n, data in new.items()]
                write_all(file.fd, _slot_offset(first), b"".join(new.values()))
                write_all(file.fd, (first - 1) * _ENTRY.size, b"".join(entries))
                for slot, block in enumerate(new, first):
                    slots[block] = slot
        except OSError as error:
            # The reader has its data already, so a full disk costs only the next fetch.
            log.info("cannot write to the cache: %s", error)
            self._discard(place, segment)
        finally:
            with self._lock:
                segment.writing -= 1

    def _reserve(
        self, place: tuple[str, int], segment: _Segment, count: int
    ) -> tuple[_Descriptor, int] | None:
        """Take the next `count` slots. Return the file and the first slot, or None if there is no room."""
        with self._lock:
            used = max(0, segment.size - _TABLE_SIZE) // BLOCK
            growth = _slot_offset(used + count + 1) - segment.size
            if self._segments.get(place) is not segment:
                return None
            if used + count >= len(_ASCENDING):  # Crashes have left it full of torn blocks.
                self._remove(place)
                return None
            if not self._make_room(growth):
                return None
            file = segment.file or self._keep_open(segment, 0 if segment.size else os.O_CREAT | os.O_TRUNC)
            segment.size += growth
            self.size += growth
            return file, used + 1

    def _slots(self, segment: _Segment) -> bytearray:
        if segment.slots is None:
            slots = self._check(segment)
            with self._lock:
                segment.slots = segment.slots or slots
        return segment.slots

    def _check(self, segment: _Segment) -> bytearray:
        slots = bytearray(SEGMENT_BLOCKS)
        with suppress(OSError, struct.error):
            file = self._open_file(segment)
            table = os.pread(file.fd, _TABLE_SIZE, 0)
            for slot in range(1, min(len(_ASCENDING), (segment.size - _TABLE_SIZE) // BLOCK + 1)):
                block, length, checksum = _ENTRY.unpack_from(table, (slot - 1) * _ENTRY.size)
                if block < SEGMENT_BLOCKS and 0 < length <= BLOCK:
                    data = os.pread(file.fd, length, _slot_offset(slot))
                    if segment.checksum(block, data) == checksum:
                        slots[block] = slot
        return slots

    def _note_use(self, place: tuple[str, int], segment: _Segment, file: _Descriptor) -> None:
        with self._lock:
            if place in self._segments:
                self._segments.move_to_end(place)
        if time.monotonic() - segment.touched > _TOUCH_SECONDS:
            segment.touched = time.monotonic()
            os.utime(file.fd)

    def _open_file(self, segment: _Segment) -> _Descriptor:
        with self._lock:
            # The name of an evicted segment may be a newer one's by now, whose slots differ.
            if not segment.size:
                raise FileNotFoundError(segment.name)
            return segment.file or self._keep_open(segment, 0)

    def _discard(self, place: tuple[str, int], segment: _Segment) -> None:
        with self._lock:
            if self._segments.get(place) is segment:
                self._remove(place)

    # The methods below need the lock.

    def _keep_open(self, segment: _Segment, flags: int) -> _Descriptor:
        if flags & os.O_CREAT:  # Someone may have emptied the cache by hand.
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        segment.file = file = _Descriptor(f"{self._folder}/{segment.name}", flags)
        self._open[segment] = None
        if len(self._open) > MAX_OPEN_SEGMENTS:
            self._open.popitem(last=False)[0].file = None
        return file

    def _make_room(self, needed: int) -> bool:
        while self.size + needed > self.limit or len(self._segments) > MAX_SEGMENTS:
            oldest = next((place for place, segment in self._segments.items() if not segment.writing), None)
            if oldest is None:
                return False
            self._remove(oldest)
        return True

    def _remove(self, place: tuple[str, int]) -> None:
        segment = self._segments.pop(place)
        self._open.pop(segment, None)
        self.size -= segment.size
        segment.size, segment.file = 0, None
        with suppress(OSError):
            os.unlink(f"{self._folder}/{segment.name}")


class MemoryCache:
    """Holds the read-ahead of a process that does not own the cache folder."""

    limit = MEMORY_CACHE_BYTES

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: OrderedDict[tuple[str, int], bytes] = OrderedDict()

    def has(self, key: str, block: int) -> bool:
        return (key, block) in self._blocks

    def read_into(self, key: str, offset: int, view: memoryview) -> bool:
        for block, skip, part in _parts(offset, view, BLOCK):
            if (data := self._blocks.get((key, block))) is None:
                return False
            part[:] = data[skip : skip + len(part)]
        return True

    def put(self, key: str, first_block: int, data: bytes) -> None:
        with self._lock:
            for block, _, part in _parts(first_block * BLOCK, memoryview(data), BLOCK):
                self._blocks[key, block] = bytes(part)
            while len(self._blocks) * BLOCK > self.limit:
                self._blocks.popitem(last=False)

    def forget(self, is_unwanted: Callable[[str], bool]) -> None:
        with self._lock:
            self._blocks = OrderedDict(item for item in self._blocks.items() if not is_unwanted(item[0][0]))
