"""Which of a frozen guest's changed pages are free, as its kernel's allocator has recorded.

The records are read from the same frozen memory that is saved, so the guest cannot use a page in between.
Only records that have changed themselves are read: freeing a page writes both its own and the first of its
block, and the others might have to come from a store. A guest that lies harms only its own memory.
"""

import numpy as np
from numpy.typing import NDArray

from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.vmm.pagemap import PAGE, PageReader, Pages

# On x86 both VMMs leave the fourth GiB of addresses to devices, and continue the RAM above it.
_GAP_START, _GAP_SIZE = (3 << 30) // PAGE, (1 << 30) // PAGE
_MAX_ORDER = 10
_BATCH = 256


def find_free(pages: Pages, read: PageReader, page_map: PageMap, size: int) -> NDArray[np.bool_]:
    """Tell for each of the changed `pages` of a memory of `size` bytes whether it is surely free."""
    is_free = np.zeros(len(pages), np.bool_)
    gap = _gap_size(page_map, size)
    if not len(pages) or gap is None:
        return is_free
    frames = np.where(pages < _GAP_START, pages, pages + gap)
    sources, firsts = _changed_records(frames, page_map)
    # A batch ends between two blocks of the largest size, so that it sees each of its blocks whole.
    cuts = np.flatnonzero(np.diff(firsts // (_BATCH * PAGE // page_map.entry_size))) + 1
    records = np.empty((_BATCH, PAGE // 8), np.uint64)
    for part, part_firsts in zip(np.split(sources, cuts), np.split(firsts, cuts), strict=True):
        if len(part):
            read(pages[part], records)
            free = _free_frames(records[: len(part)].view(np.uint32), part_firsts, page_map)
            is_free[_positions(frames, free)] = True
    return is_free


def _gap_size(page_map: PageMap, size: int) -> int | None:
    """Return how many pages of addresses the RAM skips, or None if its layout is not a usual one."""
    if size <= _GAP_START * PAGE:
        return 0 if page_map.end_of_ram <= size else None
    return {size: 0, size + _GAP_SIZE * PAGE: _GAP_SIZE}.get(page_map.end_of_ram)


def _positions(ascending: Pages, wanted: Pages) -> Pages:
    """Return where those of `wanted` stand that `ascending` has."""
    at = np.minimum(np.searchsorted(ascending, wanted), len(ascending) - 1)
    found: Pages = at[ascending[at] == wanted]
    return found


def _changed_records(frames: Pages, page_map: PageMap) -> tuple[Pages, Pages]:
    """Return which of `frames` hold records, and the first frame that each describes, ascending."""
    sources, firsts = [], []
    for offset, address, size in page_map.extents:
        start, end = np.searchsorted(frames, [address // PAGE, (address + size) // PAGE])
        sources.append(np.arange(start, end))
        firsts.append((frames[start:end] * PAGE - address + offset) // page_map.entry_size)
    return np.concatenate(sources), np.concatenate(firsts)


def _free_frames(records: NDArray[np.uint32], firsts: Pages, page_map: PageMap) -> Pages:
    def field(offset: int) -> NDArray[np.uint32]:
        return records.reshape(-1, page_map.entry_size // 4)[:, offset // 4]

    heads = np.flatnonzero(field(page_map.type) == page_map.free_type)
    heads = heads[field(page_map.order)[heads] <= _MAX_ORDER]
    if not len(heads):
        return heads
    frames = (firsts[:, None] + np.arange(PAGE // page_map.entry_size)).ravel()
    lengths = 1 << field(page_map.order)[heads].astype(np.int64)
    ends = np.searchsorted(frames, frames[heads] + lengths)
    # A vCPU may have stopped between writing a block's type and its order. So a block counts only if it is
    # aligned, and none of its pages has a reference or is the tail of a larger page.
    in_use = (field(page_map.references) | field(page_map.compound_head) & 1) != 0
    used_before = np.concatenate(([0], np.cumsum(in_use)))
    is_sound = (frames[heads] % lengths == 0) & (used_before[ends] == used_before[heads])
    edges = np.bincount(heads[is_sound], minlength=len(frames) + 1)
    edges -= np.bincount(ends[is_sound], minlength=len(frames) + 1)
    free: Pages = frames[np.cumsum(edges[:-1]) > 0]
    return free
