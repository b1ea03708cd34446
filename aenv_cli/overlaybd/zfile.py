"""ZFile: a file compressed block by block, so that any part of it can be read alone."""

import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import google_crc32c
import lz4.block
import numpy as np
import zstandard

from aenv_cli.errors import CorruptData, InvalidInput, LimitExceeded, Unsupported
from aenv_cli.overlaybd.source import BlobSource, Bytes, read_exactly

Algorithm = Literal["lz4", "zstd"]

HEADER_SIZE = 512
MAGIC = b"ZFile\0\1\0tuji.yyf@Alibaba"
MAX_BLOCKS = 1 << 25
MAX_BLOCK_SIZE = 65536
# Upstream reads a block into 64 KiB, which a block of 64 KiB that does not compress would overflow.
MAX_WRITTEN_BLOCK_SIZE = 32768

_FIELDS = struct.Struct("<24sIIQQQQI4xIBBB5xIB7x")
_DIGEST = slice(28, 32)
_IS_HEADER, _IS_DATA, _IS_SEALED, _HAS_DIGEST, _INDEX_COMPRESSED = 1, 2, 4, 16, 32
_CODES: dict[Algorithm, int] = {"lz4": 1, "zstd": 2}
_BLOCK_SEED = 100007
_ZSTD_LEVEL = 1
_per_thread = threading.local()


class _Header(NamedTuple):
    magic: bytes = MAGIC
    struct_size: int = _FIELDS.size
    digest: int = 0
    flags: int = 0
    index_offset: int = 0
    blocks: int = 0
    original_size: int = 0
    index_crc: int = 0
    block_size: int = 0
    algorithm: int = 0
    level: int = 0
    use_dict: int = 0
    dict_size: int = 0
    verify: int = 1

    def pack(self) -> bytes:
        block = bytearray(_FIELDS.pack(*self).ljust(HEADER_SIZE, b"\0"))
        block[_DIGEST] = _crc(bytes(block)).to_bytes(4, "little")
        return bytes(block)


def _crc(data: bytes, seed: int = 0) -> int:
    """CRC-32C as upstream has it: without the usual inversion before and after."""
    return int(google_crc32c.extend(seed ^ 0xFFFFFFFF, data)) ^ 0xFFFFFFFF


def ends_with_trailer(source: BlobSource) -> bool:
    """Tell a bare ZFile by its end, which spares a remote reader the request for its start."""
    if source.size < 2 * HEADER_SIZE:
        return False
    trailer = _Header(*_FIELDS.unpack_from(read_exactly(source, source.size - HEADER_SIZE, HEADER_SIZE)))
    return trailer.magic == MAGIC and trailer.index_offset + 4 * trailer.blocks + HEADER_SIZE == source.size


class ZFile:
    """The original bytes of a ZFile, as a `BlobSource`. Every block read is verified."""

    def __init__(self, source: BlobSource) -> None:
        self._source = source
        self._trailer = trailer = _read_trailer(source)
        self.size = trailer.original_size
        self.block_size = trailer.block_size
        self.has_checksums = bool(trailer.verify)
        table = read_exactly(source, trailer.index_offset, 4 * trailer.blocks)
        if trailer.flags & _HAS_DIGEST and _crc(table) != trailer.index_crc:
            raise CorruptData("its jump table does not match its checksum")
        lengths = np.frombuffer(table, "<u4")
        offsets = np.cumsum(np.append(HEADER_SIZE + trailer.dict_size, lengths), dtype=np.int64)
        plausible = (lengths > 4 * bool(trailer.verify)) & (lengths <= self.block_size + 1024)
        if offsets[-1] > trailer.index_offset or not np.all(plausible):
            raise CorruptData("its jump table is invalid")
        self._offsets = offsets.data

    def read_at(self, offset: int, length: int) -> bytes:
        length = min(length, self.size - offset)
        if length <= 0:
            return b""
        stored = read_exactly(self._source, *self.stored_range(offset, length))
        skip = offset % self.block_size
        return self.decode(offset, length, stored)[skip : skip + length]

    def stored_range(self, offset: int, length: int) -> tuple[int, int]:
        """Return the offset and length of the compressed blocks that hold an original range."""
        blocks = self._blocks(offset, length)
        return self._offsets[blocks.start], self._offsets[blocks.stop] - self._offsets[blocks.start]

    def decode(self, offset: int, length: int, stored: bytes) -> bytes:
        """Verify and decompress the bytes of `stored_range(offset, length)` into whole blocks."""
        blocks, offsets = self._blocks(offset, length), self._offsets
        base = offsets[blocks.start]
        return b"".join(self._decode(n, stored[offsets[n] - base : offsets[n + 1] - base]) for n in blocks)

    def _blocks(self, offset: int, length: int) -> range:
        return range(offset // self.block_size, (offset + length - 1) // self.block_size + 1)

    def _decode(self, number: int, stored: bytes) -> bytes:
        if self.has_checksums:
            stored, checksum = stored[:-4], int.from_bytes(stored[-4:], "little")
            if _crc(stored, _BLOCK_SEED) != checksum:
                raise CorruptData(f"block {number} of a compressed layer does not match its checksum")
        size = min(self.block_size, self.size - number * self.block_size)
        try:
            if self._trailer.algorithm == _CODES["lz4"]:
                block = bytes(lz4.block.decompress(stored, uncompressed_size=size))
            else:
                block = _unzstd(stored, size)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError):
            block = b""
        if len(block) != size:
            raise CorruptData(f"block {number} of a compressed layer does not decompress")
        return block


def _unzstd(stored: bytes, size: int) -> bytes:
    # The library allocates what the frame declares, whatever `max_output_size` says.
    if zstandard.frame_content_size(stored) not in (size, -1):
        return b""
    if not hasattr(_per_thread, "zstd"):
        _per_thread.zstd = zstandard.ZstdDecompressor()
    decompressor: zstandard.ZstdDecompressor = _per_thread.zstd
    return decompressor.decompress(stored, max_output_size=size)


def _read_trailer(source: BlobSource) -> _Header:
    block = read_exactly(source, source.size - HEADER_SIZE, HEADER_SIZE)
    trailer = _Header(*_FIELDS.unpack_from(block))
    if trailer.magic != MAGIC or trailer.flags & (_IS_HEADER | _IS_SEALED) != _IS_SEALED:
        raise CorruptData("it is truncated: the compressed file has no trailer")
    blanked = block[: _DIGEST.start] + bytes(4) + block[_DIGEST.stop :]
    if trailer.flags & _HAS_DIGEST and _crc(blanked) != trailer.digest:
        raise CorruptData("its trailer does not match its checksum")
    if trailer.algorithm not in _CODES.values() or trailer.use_dict or trailer.flags & _INDEX_COMPRESSED:
        raise Unsupported("it is compressed with something other than plain LZ4 or zstd")
    if not _is_block_size(trailer.block_size, MAX_BLOCK_SIZE):
        raise CorruptData(f"its block size, {trailer.block_size}, is invalid")
    if trailer.blocks != -(-trailer.original_size // trailer.block_size):
        raise CorruptData("its jump table does not match its size")
    if trailer.blocks > MAX_BLOCKS:
        raise LimitExceeded(f"it has {trailer.blocks} blocks, and the limit is {MAX_BLOCKS}")
    return trailer


def _is_block_size(size: int, limit: int) -> bool:
    return 512 <= size <= limit and size.bit_count() == 1


def compress(content: Iterable[Bytes], algorithm: Algorithm, block_size: int) -> Iterator[bytes]:
    """Yield the ZFile of `content`, piece by piece."""
    if not _is_block_size(block_size, MAX_WRITTEN_BLOCK_SIZE):
        raise InvalidInput(f"a block size is a power of two from 512 to {MAX_WRITTEN_BLOCK_SIZE}")
    header = _Header(block_size=block_size, algorithm=_CODES[algorithm])
    yield header._replace(flags=_IS_HEADER | _IS_DATA | _HAS_DIGEST).pack()
    zstd = zstandard.ZstdCompressor(level=_ZSTD_LEVEL)
    lengths, size = [], 0
    for block in _reblock(content, block_size):
        stored = zstd.compress(block) if algorithm == "zstd" else lz4.block.compress(block, store_size=False)
        yield stored + _crc(stored, _BLOCK_SEED).to_bytes(4, "little")
        lengths.append(len(stored) + 4)
        size += len(block)
    table = np.array(lengths, "<u4").tobytes()
    yield table
    yield header._replace(
        flags=_IS_DATA | _IS_SEALED | _HAS_DIGEST,
        index_offset=HEADER_SIZE + sum(lengths),
        blocks=len(lengths),
        original_size=size,
        index_crc=_crc(table),
    ).pack()


def _reblock(content: Iterable[Bytes], size: int) -> Iterator[bytearray]:
    pending = bytearray()
    for piece in content:
        pending += piece
        while len(pending) >= size:
            yield pending[:size]
            del pending[:size]
    if pending:
        yield pending
