/* Where the kernel keeps its `struct page`s, from which the host reads which pages of a frozen guest are
 * free. The kernel publishes their layout as VMCOREINFO, so that crash dumps can leave out the same pages. */
#pragma once

#include <stdint.h>

#define MAX_PAGE_MAP_EXTENTS 1024

struct page_map {
    /* The size of a struct page, and the offsets of its fields. */
    uint32_t entry_size, type, order, references, compound_head;
    /* The type of the first page of a free block. */
    uint32_t free_type;
    uint64_t end_of_ram;
    uint64_t extent_count;
    /* Parts of the array, in ascending order: how far into it each begins, and its physical address,
     * which counts from the start of the RAM. */
    struct {
        uint64_t offset, address, size;
    } extents[MAX_PAGE_MAP_EXTENTS];
};

/* It has no extents if the kernel does not tell all of this. Only the main loop may call it. */
const struct page_map *page_map(void);
