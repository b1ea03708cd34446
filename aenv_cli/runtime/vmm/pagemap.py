"""Which pages of a private mapping another process has written, and what they hold."""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# The unit of guests and of memory layers. The kernel tells of the host's pages, which on ARM64 may be larger.
PAGE = 4096
HOST_PAGE = mmap.PAGESIZE
Pages = NDArray[np.int64]
# Copies pages to the start of an array. It is called from several threads at once.
PageReader = Callable[[Pages, NDArray[np.uint64]], None]

_PAGEMAP_SCAN = 0xC0606610
_IS_FILE, _IS_PRESENT, _IS_SWAPPED = 1 << 2, 1 << 3, 1 << 4
_SCAN_REGIONS = 8192
_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
_libc.process_vm_readv.argtypes = (ctypes.c_int, *(ctypes.c_void_p, ctypes.c_ulong) * 2, ctypes.c_ulong)


def runs(pages: Pages) -> tuple[Pages, Pages]:
    """Turn ascending page numbers into the byte offsets and lengths of their runs."""
    if len(pages) and pages[-1] - pages[0] == len(pages) - 1:  # As most batches of a large capture are.
        return pages[:1] * PAGE, np.array([len(pages) * PAGE])
    firsts = np.flatnonzero(np.diff(pages, prepend=-2) != 1)
    return pages[firsts] * PAGE, np.diff(firsts, append=len(pages)) * PAGE


def written_pages(pid: int, address: int, size: int) -> Pages:
    """Number, from `address`, the pages that are in RAM or swap and no longer the file's."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table:
        pages = _scan_if_possible(table.fileno(), address, size)
        return read_pagemap(table.fileno(), address, size) if pages is None else pages


def has_written(pid: int, address: int, size: int, least: int) -> bool:
    """Whether `written_pages` come to `least` bytes. Where counting is slow, the whole process is counted."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table:
        pages = _scan_if_possible(table.fileno(), address, size, least // HOST_PAGE)
    return (anonymous_bytes(pid) if pages is None else len(pages) * PAGE) >= least


def anonymous_bytes(pid: int) -> int:
    """Return how much of a process's RAM is no file's."""
    with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
        _, resident, of_files, *_ = map(int, file.read().split())
    return (resident - of_files) * HOST_PAGE


def _scan_if_possible(fd: int, address: int, size: int, most: int = 0) -> Pages | None:
    try:
        return scan_pagemap(fd, address, size, most)
    except OSError as error:
        if error.errno not in (errno.ENOTTY, errno.EINVAL):
            raise
        return None


def scan_pagemap(fd: int, address: int, size: int, most: int = 0) -> Pages:
    """Ask with PAGEMAP_SCAN (Linux 6.7), whose cost follows the pages in use and not the size.

    With `most`, it stops once it has at least so many of the host's pages.
    """
    regions = np.zeros((_SCAN_REGIONS, 3), np.int64)
    found: list[Pages] = []
    position, end = address, address + size
    while position < end and not (most and sum(len(part) for part in found) * PAGE >= most * HOST_PAGE):
        wanted = (_IS_FILE, _IS_FILE, _IS_PRESENT | _IS_SWAPPED, 0)
        request = bytearray(
            struct.pack("12Q", 96, 0, position, end, 0, regions.ctypes.data, _SCAN_REGIONS, most, *wanted)
        )
        count = fcntl.ioctl(fd, _PAGEMAP_SCAN, request)
        firsts, ends = ((regions[:count, column] - address) // PAGE for column in (0, 1))
        counts = ends - firsts
        found.append(np.repeat(ends - np.cumsum(counts), counts) + np.arange(counts.sum()))
        # Some kernels report a `walk_end` that lies before regions they have already returned.
        position = max(struct.unpack_from("Q", request, 32)[0], int(regions[count - 1, 1]) if count else 0)
    return np.concatenate(found)


def read_pagemap(fd: int, address: int, size: int) -> Pages:
    table = os.pread(fd, size // HOST_PAGE * 8, address // HOST_PAGE * 8)
    if len(table) != size // HOST_PAGE * 8:
        raise ProcessLookupError(errno.ESRCH, "the process has exited")
    # From the top bit down: present, swapped, file-backed.
    flags = np.frombuffer(table, np.uint8)[7::8] >> 5
    return np.flatnonzero(((flags > 1) & (flags & 1 == 0)).repeat(HOST_PAGE // PAGE))


def read_pages(pid: int, address: int, pages: Pages, into: NDArray[np.uint64]) -> None:
    """Copy at most 1,024 runs of pages, the kernel's limit for one call, to the start of `into`."""
    offsets, lengths = runs(pages)
    remote = np.empty((len(offsets), 2), np.int64)
    remote[:, 0], remote[:, 1] = offsets + address, lengths
    local = np.array([into.ctypes.data, len(pages) * PAGE])
    count = _libc.process_vm_readv(pid, local.ctypes.data, 1, remote.ctypes.data, len(remote), 0)
    if count != len(pages) * PAGE:
        code = ctypes.get_errno() if count < 0 else errno.EFAULT
        raise OSError(code, os.strerror(code))
