"""Hashes of a stored layer's blocks, by which a node checks what another node sends.

A ZFile's own checksums travel with its blocks, so they cannot tell whether a peer sent the right ones.
These come from the store. A **table** beside the blob has a hash for each block of the decompressed layer,
and each document that names the blob has the hashes of that table's blocks.
"""

import hashlib
from collections.abc import Callable

from aenv_cli.overlaybd.layer import ending_bytes
from aenv_cli.overlaybd.source import BlobSource, Bytes, read_exactly
from aenv_cli.registry.layers import BlockHashes

VERSION = 1
BLOCK = 32 << 10
# Of a SHA-256.
HASH_BYTES = 16
_CHUNK_BYTES = 32 * BLOCK


def ending_start(size: int) -> int:
    """Return the first block of a blob's ending."""
    return (size - ending_bytes(size)) // BLOCK


def table_size(plain_size: int) -> int:
    return -(-plain_size // BLOCK) * HASH_BYTES


def hash_blocks(data: Bytes) -> bytes:
    view = memoryview(data)
    return b"".join(
        hashlib.sha256(view[start : start + BLOCK]).digest()[:HASH_BYTES]
        for start in range(0, len(view), BLOCK)
    )


def hash_blob(
    stored: BlobSource, plain: BlobSource, on_progress: Callable[[], None]
) -> tuple[BlockHashes, bytes]:
    """Return a blob's hashes and its table. `plain` is the blob decompressed."""

    def hash_from(source: BlobSource, block: int) -> bytes:
        hashes = []
        for start in range(block * BLOCK, source.size, _CHUNK_BYTES):
            hashes.append(hash_blocks(read_exactly(source, start, min(_CHUNK_BYTES, source.size - start))))
            on_progress()
        return b"".join(hashes)

    first = ending_start(stored.size)
    table = hash_from(plain, 0) if first else b""
    return BlockHashes(version=VERSION, ending=hash_from(stored, first), table=hash_blocks(table)), table
