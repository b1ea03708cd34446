"""A layer's blob, decompressed and verified as a stream."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import zstandard

from aenv_cli.errors import CorruptData, InvalidInput, LimitExceeded
from aenv_cli.registry.convert.libext2fs import LARGER_DISK_HINT

_CHUNK_BYTES = 1 << 20
_INPUT_BYTES = 1 << 18
_GZIP = b"\x1f\x8b\x08"
# A frame, or a skippable frame.
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_DIFF_ID = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")
_DAMAGED_HINT = "the image is damaged: build or push it again"


def plain_tar(
    blob: Path, diff_id: str, *, max_bytes: int, on_bytes: Callable[[int], None]
) -> Iterator[bytes]:
    """Yield the tar inside a blob. The digest is checked before the iteration ends."""
    if not _DIFF_ID.fullmatch(diff_id):
        raise InvalidInput("its diff ID is no SHA-256 or SHA-512 digest")
    digest, total = hashlib.new(diff_id.partition(":")[0]), 0
    with blob.open("rb") as file:
        try:
            for chunk in _decompress(file):
                total += len(chunk)
                if total > max_bytes:
                    message = f"it unpacks to more than the virtual disk's {max_bytes >> 20:,} MiB"
                    raise LimitExceeded(message, hint=LARGER_DISK_HINT)
                digest.update(chunk)
                on_bytes(file.tell())
                yield chunk
        except (zlib.error, zstandard.ZstdError) as error:
            raise CorruptData(f"it does not decompress: {error}", hint=_DAMAGED_HINT) from error
        on_bytes(file.tell())
    if (actual := f"{digest.name}:{digest.hexdigest()}") != diff_id:
        raise CorruptData(f"its content has another digest, {actual}", hint=_DAMAGED_HINT)


def _decompress(file: BinaryIO) -> Iterator[bytes]:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP):
        return _gunzip(file)
    if _ZSTD.match(magic):
        file = zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True, closefd=False)
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def _gunzip(file: BinaryIO) -> Iterator[bytes]:
    """`gzip.open` works in steps of 8 KiB, each of which must win the GIL back from the node."""
    data = b""
    while data := data or file.read(_INPUT_BYTES):
        member = zlib.decompressobj(wbits=31)
        while not member.eof:
            data = data or file.read(_INPUT_BYTES)
            chunk = member.decompress(data, _CHUNK_BYTES)
            if not (chunk or data or member.eof):
                raise CorruptData("its gzip stream is cut short", hint=_DAMAGED_HINT)
            yield chunk
            data = member.unconsumed_tail
        data = member.unused_data.lstrip(b"\0")
        while not data and (padding := file.read(_INPUT_BYTES)):
            data = padding.lstrip(b"\0")
