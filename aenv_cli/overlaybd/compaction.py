"""Rewrites layers with only their live data, in the order of the disk."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from aenv_cli.overlaybd import lsmt, zfile
from aenv_cli.overlaybd.chain import Chain
from aenv_cli.overlaybd.index import ZEROED, Index, ints
from aenv_cli.overlaybd.layer import Layer
from aenv_cli.overlaybd.source import Bytes, file_errors
from aenv_cli.overlaybd.writer import LayerWriter


class Sink(Protocol):
    def write(self, data: bytes, /) -> object: ...


def compact(
    layers: Sequence[Layer],
    out_path: Path,
    *,
    uuid: str,
    parent_uuid: str | None,
    drop_zeros: bool = False,
    on_progress: Callable[[], object] = lambda: None,
) -> None:
    """Merge a run of layers, lowest first, into one that stands for them all.

    `drop_zeros` leaves zeroed ranges out, which is right only for a run that nothing lies below.
    """
    chain = Chain(layers)
    with LayerWriter(out_path, uuid=uuid, parent_uuid=parent_uuid, size=chain.size) as writer:
        for offset, view in chain.pieces():
            writer.add(offset, view)
            on_progress()
        if not drop_zeros:
            merged = _merged(chain)
            zeroed = merged.positions == ZEROED
            writer.add_zeros(merged.starts[zeroed], merged.lengths[zeroed])


def export_layer(
    layer: Layer,
    out_file: Sink,
    *,
    parent_uuid: str | None = None,
    algorithm: zfile.Algorithm = "zstd",
    block_size: int = zfile.MAX_WRITTEN_BLOCK_SIZE,
) -> tuple[str, int]:
    """Write a layer compacted and compressed, and return the digest and size of what was written.

    The same content gives the same bytes. `parent_uuid` replaces the layer's own; "" stands for none.
    """
    parent = layer.parent_uuid if parent_uuid is None else parent_uuid
    header = lsmt.Header.new(layer.uuid, parent, layer.virtual_size)
    digest, size = hashlib.sha256(), 0
    with file_errors(f"export layer {layer.uuid}"):
        for piece in zfile.compress(_compacted(Chain([layer]), header), algorithm, block_size):
            out_file.write(piece)
            digest.update(piece)
            size += len(piece)
    return f"sha256:{digest.hexdigest()}", size


class PlainExport:
    """What a layer's export for a store decompresses to, as a `BlobSource`, without writing it."""

    def __init__(self, layer: Layer, parent_uuid: str = "") -> None:
        chain, header = Chain([layer]), lsmt.Header.new(layer.uuid, parent_uuid, layer.virtual_size)
        held = _merged(chain).without_zeros()
        ends = lsmt.HEADER_SIZE + np.cumsum(held.lengths)
        self._layer = layer
        # From ranges of the export to positions in the layer.
        self._data = Index.of(ends - held.lengths, ends, held.positions).coalesced()
        self._ending_at = lsmt.HEADER_SIZE + int(held.lengths.sum())
        self._header, self._ending = header.pack(), _ending(chain, header)
        self.size = self._ending_at + len(self._ending)

    def read_at(self, offset: int, length: int) -> bytes:
        end = max(offset, min(offset + length, self.size))
        view = memoryview(bytearray(end - offset))
        for at, part in ((0, self._header), (self._ending_at, self._ending)):
            if (start := max(offset, at)) < (stop := min(end, at + len(part))):
                view[start - offset : stop - offset] = part[start - at : stop - at]
        data = self._data.within(ints([offset]), ints([end]))
        for start, stop, position in np.column_stack((data.starts, data.ends, data.positions)).tolist():
            self._layer.read_data(position, view[start - offset : stop - offset])
        return bytes(view)


def _merged(chain: Chain) -> Index:
    return Index.stack([layer.index for layer in chain.layers]).within(ints([0]), ints([chain.size]))


def _compacted(chain: Chain, header: lsmt.Header) -> Iterator[Bytes]:
    yield header.pack()
    for _, view in chain.pieces():
        yield view
    yield _ending(chain, header)


def _ending(chain: Chain, header: lsmt.Header) -> bytes:
    merged = _merged(chain)
    zeroed = merged.positions == ZEROED
    stored = np.where(zeroed, 0, merged.lengths)
    positions = np.where(zeroed, ZEROED, lsmt.HEADER_SIZE + np.cumsum(stored) - stored)
    index = Index.of(merged.starts, merged.ends, positions)
    return lsmt.pack_ending(header, index, lsmt.HEADER_SIZE + int(stored.sum()))
