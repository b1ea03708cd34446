"""The bytes of an LSMT file: a header, data, an index and a trailer."""

import struct
from dataclasses import dataclass, replace
from uuid import UUID

import numpy as np

from aenv_cli.errors import CorruptData, Incompatible, InvalidInput, LimitExceeded
from aenv_cli.overlaybd.index import ZEROED, Index, ints
from aenv_cli.overlaybd.source import BlobSource, read_exactly

SECTOR = 512
HEADER_SIZE = 4096
MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
MAX_MAPPINGS = 1 << 23
MAX_VIRTUAL_SIZE = 1 << 46

_FIELDS = struct.Struct("<24sIIQQQ37s37s2xBB256x")
_IS_HEADER, _IS_DATA, _IS_SEALED = 1, 2, 4
_VERSION = 1
_NO_UUID = str(UUID(int=0))

_ENTRY_SIZE = 16
_OFFSET_BITS, _POSITION_BITS = 50, 55
_PADDING_OFFSET = (1 << _OFFSET_BITS) - 1
# The field holds 16,383 sectors. Whole pages keep the pieces of a long range aligned.
_MAX_LENGTH = 16376 * SECTOR


@dataclass(frozen=True)
class Header:
    """What the header and the trailer both hold. An absent UUID is the empty string."""

    uuid: str
    parent_uuid: str
    virtual_size: int
    index_offset: int = 0
    index_entries: int = 0

    @classmethod
    def new(cls, uuid: str, parent_uuid: str | None, size: int) -> "Header":
        if not 0 < size <= MAX_VIRTUAL_SIZE or size % SECTOR:
            raise InvalidInput(
                f"cannot make a layer of {size} bytes: the size must be a multiple of {SECTOR},"
                f" up to {MAX_VIRTUAL_SIZE}"
            )
        for text in (uuid, parent_uuid):
            if text and _parse_uuid(text.encode()) != text.lower() and text != _NO_UUID:
                raise InvalidInput(f"cannot make a layer: {text!r} is not a UUID")
        return cls(uuid, parent_uuid or "", size)

    @classmethod
    def parse(cls, block: bytes, *, trailer: bool) -> "Header":
        magic, _, flags, offset, entries, size, uuid, parent, version, _ = _FIELDS.unpack_from(block)
        if magic != MAGIC:
            raise CorruptData("it is truncated, or is no OverlayBD layer")
        if trailer and flags & (_IS_HEADER | _IS_DATA | _IS_SEALED) != _IS_DATA | _IS_SEALED:
            raise CorruptData("it is not sealed")
        if version > _VERSION:
            raise Incompatible(f"it has LSMT version {version}", hint="upgrade aenv")
        if size > MAX_VIRTUAL_SIZE:
            raise LimitExceeded(f"its disk is larger than the limit of {MAX_VIRTUAL_SIZE} bytes")
        return cls(_parse_uuid(uuid), _parse_uuid(parent), size, offset, entries)

    def pack(self, *, trailer: bool = False) -> bytes:
        flags = _IS_DATA | (0 if trailer else _IS_HEADER) | (_IS_SEALED if self.index_offset else 0)
        uuids = [(text or _NO_UUID).encode() for text in (self.uuid, self.parent_uuid)]
        place = (self.index_offset, self.index_entries, self.virtual_size)
        return _FIELDS.pack(MAGIC, _FIELDS.size, flags, *place, *uuids, _VERSION, 1).ljust(HEADER_SIZE, b"\0")


def _parse_uuid(field: bytes) -> str:
    try:
        uuid = UUID(field.partition(b"\0")[0].decode())
    except ValueError:
        return ""
    return str(uuid) if uuid.int else ""


def pack_ending(header: Header, index: Index, data_end: int) -> bytes:
    """Return the index and the trailer that seal a file whose data ends at `data_end`."""
    index = index.coalesced().split(_MAX_LENGTH)
    _check_count(len(index))
    zeroed = index.positions == ZEROED
    # Upstream wants even a zeroed mapping to point into the data section.
    positions = np.where(zeroed, HEADER_SIZE, index.positions) // SECTOR
    entries = np.empty((len(index), 2), "<i8")
    entries[:, 0] = index.starts // SECTOR | index.lengths // SECTOR << _OFFSET_BITS
    entries[:, 1] = positions | ints(zeroed) << _POSITION_BITS
    padding = bytes(-(data_end + entries.nbytes) % HEADER_SIZE)
    sealed = replace(header, index_offset=data_end, index_entries=len(index))
    return entries.tobytes() + padding + sealed.pack(trailer=True)


def read_ending(source: BlobSource) -> tuple[Header, Index]:
    """Read and validate a sealed file's trailer and index. Its header may hold garbage."""
    trailer_offset = source.size - HEADER_SIZE
    header = Header.parse(read_exactly(source, trailer_offset, HEADER_SIZE), trailer=True)
    length = header.index_entries * _ENTRY_SIZE
    if not HEADER_SIZE <= header.index_offset <= trailer_offset - length:
        raise CorruptData("its index lies outside the file")
    _check_count(header.index_entries)
    entries = np.frombuffer(read_exactly(source, header.index_offset, length), "<u8").reshape(-1, 2)
    offsets, lengths = ints(entries[:, 0] & _PADDING_OFFSET), ints(entries[:, 0] >> _OFFSET_BITS)
    real = (offsets != _PADDING_OFFSET) & (lengths > 0)
    offsets, lengths, places = offsets[real], lengths[real], entries[real, 1]
    sectors = ints(places & (1 << _POSITION_BITS) - 1)
    zeroed = (places >> _POSITION_BITS & 1).astype(bool)
    inside = (sectors >= HEADER_SIZE // SECTOR) & (sectors + lengths <= header.index_offset // SECTOR)
    if not np.all(inside | zeroed):
        raise CorruptData("its index points outside its data")
    positions = np.where(zeroed, ZEROED, sectors * SECTOR)
    index = Index.of(offsets * SECTOR, (offsets + lengths) * SECTOR, positions)
    if not index.is_disjoint:
        raise CorruptData("its index is out of order")
    return header, index.coalesced()


def _check_count(mappings: int) -> None:
    if mappings > MAX_MAPPINGS:
        raise LimitExceeded(f"the layer has {mappings} mappings, and the limit is {MAX_MAPPINGS}")
