"""Turning a guest's changed pages into a memory layer."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from aenv_cli.overlaybd import Chain, LayerWriter
from aenv_cli.runtime.vmm.pagemap import PAGE, Pages, runs

_WORDS = PAGE // 8
# Small enough to stay in the CPU's cache between the read and the write.
_BATCH = 256

PageReader = Callable[[Pages, NDArray[np.uint64]], None]


def write_pages(pages: Pages, read: PageReader, layer: LayerWriter, earlier: Chain | None = None) -> None:
    """Store `pages`, leaving out the data of those that are zero and those that `earlier` has as they are."""
    buffer = np.empty((_BATCH, _WORDS), np.uint64)
    before = np.empty_like(buffer)
    for start in range(0, len(pages), _BATCH):
        batch = pages[start : start + _BATCH]
        read(batch, buffer)
        data = buffer[: len(batch)]
        zero = _zero_pages(data)
        keep = ~zero
        if earlier is not None:
            _read_chain(earlier, batch, before)
            keep &= (data != before[: len(batch)]).any(axis=1)
        if zero.any():
            layer.add_zeros(*runs(batch[zero]))
        if keep.any():
            layer.add_scattered(*runs(batch[keep]), (data if keep.all() else data[keep]).data.cast("B"))


def _zero_pages(data: NDArray[np.uint64]) -> NDArray[np.bool_]:
    # Most pages in use show it in one of a few words, which spares reading the others.
    zero: NDArray[np.bool_] = (data[:, 0] | data[:, _WORDS // 2] | data[:, -1]) == 0
    if zero.any():
        zero[zero] = data[zero].max(axis=1) == 0
    return zero


def _read_chain(chain: Chain, pages: Pages, into: NDArray[np.uint64]) -> None:
    view = into.data.cast("B")
    offsets, lengths = runs(pages)
    for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
        chain.read_into(offset, view[:length])
        view = view[length:]
