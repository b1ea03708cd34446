"""Diff snapshots: sparse files whose data are the pages that changed, and whose holes are the others."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from aenv_cli.overlaybd import LayerWriter
from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.vmm.capture import write_pages
from aenv_cli.runtime.vmm.pagemap import HOST_PAGE, PAGE, Pages, runs

# With `force` in it, every tmpfs has huge pages, whatever its options.
HUGE_TMPFS = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
# The sizes of the guests whose diffs are being written to RAM now.
_reserved: list[int] = []


def data_pages(fd: int) -> Pages:
    starts, ends = [], [0]
    try:
        while True:
            starts.append(os.lseek(fd, ends[-1], os.SEEK_DATA))
            ends.append(os.lseek(fd, starts[-1], os.SEEK_HOLE))
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
    stops = np.array(ends[1:], np.int64) // PAGE
    counts = stops - np.array(starts, np.int64) // PAGE
    pages: Pages = np.repeat(stops - np.cumsum(counts), counts) + np.arange(counts.sum())
    return pages


def write_layer(fd: int, layer: LayerWriter, page_map: PageMap | None = None) -> None:
    def read(pages: Pages, into: NDArray[np.uint64]) -> None:
        view = into.data.cast("B")
        offsets, lengths = runs(pages)
        for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
            if os.preadv(fd, [view[:length]], offset) != length:
                raise OSError(errno.EIO, "the diff snapshot is cut short")
            view = view[length:]

    write_pages(data_pages(fd), read, layer, page_map=page_map)


@contextmanager
def room_in_ram(size: int) -> Iterator[bool]:
    """Yield whether the host can spare the memory for a guest's whole diff, and keep others from it."""
    _reserved.append(size)
    try:
        yield sum(_reserved) < psutil.virtual_memory().available // 2
    finally:
        _reserved.remove(size)


def keeps_holes(folder: Path) -> bool:
    """Whether a file system now tells written pages from others exactly. One with larger blocks, or that
    stores zeros as holes, would have us save zeros over good pages, or old pages in place of zeros."""
    with suppress(OSError), open(os.open(folder, os.O_TMPFILE | os.O_RDWR), "r+b", buffering=0) as file:
        fd = file.fileno()
        os.ftruncate(fd, 1024 * HOST_PAGE)
        # A tmpfs with huge pages would pass the rest whenever the kernel has none to spare.
        if os.fstat(fd).st_blksize > HOST_PAGE:
            return False
        os.pwrite(fd, bytes(HOST_PAGE), HOST_PAGE)
        os.pwrite(fd, os.urandom(HOST_PAGE), 3 * HOST_PAGE)
        os.fsync(fd)
        return np.array_equal(data_pages(fd) * PAGE // HOST_PAGE, np.repeat([1, 3], HOST_PAGE // PAGE))
    return False
