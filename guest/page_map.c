#include "page_map.h"

#include <elf.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util.h"

#define PAGE_BITS 12
#define MAX_SEGMENTS 64
#define NOTES_SIZE (32u << 10)
#define GIB (1ull << 30)

#define MAX_LEVELS 5
#define TABLE_BITS 9
#define ENTRY_PRESENT 1
#ifdef __aarch64__
#define TOP_TABLE "\nSYMBOL(swapper_pg_dir)="
#define ENTRY_IS_HUGE(entry) (!((entry) & 2))
#define ENTRY_ADDRESS 0x0000fffffffff000
#else
#define TOP_TABLE "\nSYMBOL(init_top_pgt)="
#define ENTRY_IS_HUGE(entry) ((entry) & 0x80)
#define ENTRY_ADDRESS 0x000ffffffffff000
#endif

/* /proc/kcore. Whatever is missing from it reads as zero, and sets `bad`. */
struct core {
    int fd;
    bool bad;
    /* The virtual addresses of the array and of the kernel's top page table. */
    uint64_t array, top_table;
    int levels;
    /* ARM64's RAM begins above its devices. The host is told addresses that count from there. */
    uint64_t start_of_ram;
    /* Neighbouring addresses share their upper tables. */
    struct step {
        uint64_t at, entry;
    } last_walk[MAX_LEVELS];
    size_t segment_count;
    Elf64_Phdr segments[MAX_SEGMENTS];
    char notes[NOTES_SIZE + 1];
};

static bool is_ram(const Elf64_Phdr *segment)
{
    return segment->p_type == PT_LOAD && segment->p_paddr != (Elf64_Addr)-1;
}

static bool read_headers(struct core *core)
{
    Elf64_Ehdr header;
    if (pread(core->fd, &header, sizeof header, 0) != sizeof header || header.e_phnum > MAX_SEGMENTS)
        return false;
    core->segment_count = header.e_phnum;
    ssize_t size = (ssize_t)(header.e_phnum * sizeof *core->segments);
    const Elf64_Phdr *notes = core->segments;
    return pread(core->fd, core->segments, (size_t)size, (off_t)header.e_phoff) == size &&
           notes->p_type == PT_NOTE && notes->p_filesz <= NOTES_SIZE &&
           pread(core->fd, core->notes, notes->p_filesz, (off_t)notes->p_offset) == (ssize_t)notes->p_filesz;
}

static uint64_t read_word(struct core *core, uint64_t address, bool physical)
{
    uint64_t word;
    for (const Elf64_Phdr *one = core->segments; one < core->segments + core->segment_count; one++) {
        uint64_t offset = address - (physical ? one->p_paddr : one->p_vaddr);
        if (is_ram(one) && offset < one->p_memsz &&
            pread(core->fd, &word, sizeof word, (off_t)(one->p_offset + offset)) == sizeof word)
            return word;
    }
    core->bad = true;
    return 0;
}

static uint64_t read_note(struct core *core, const char *key, int base)
{
    const char *found = memmem(core->notes, NOTES_SIZE, key, strlen(key));
    core->bad |= !found;
    return found ? strtoull(found + strlen(key), NULL, base) : 0;
}

/* Returns the physical address, or 0 where nothing is mapped, and for how many bytes that goes on. */
static uint64_t translate(struct core *core, uint64_t address, uint64_t *size)
{
    uint64_t table = core->top_table;
    for (int level = core->levels - 1;; level--) {
        int shift = PAGE_BITS + level * TABLE_BITS;
        uint64_t span = 1ull << shift, index = (address >> shift) % (1u << TABLE_BITS);
        struct step *step = &core->last_walk[level];
        uint64_t at = table + index * sizeof step->entry;
        if (step->at != at)
            *step = (struct step){at, read_word(core, at, level < core->levels - 1)};
        uint64_t entry = step->entry;
        *size = span - address % span;
        table = entry & ENTRY_ADDRESS;
        if (!(entry & ENTRY_PRESENT))
            return 0;
        if (level == 0 || ENTRY_IS_HUGE(entry))
            return table - table % span + address % span;
    }
}

static void add_extent(struct page_map *map, uint64_t offset, uint64_t address, uint64_t size)
{
    if (map->extent_count > 0) {
        __auto_type last = &map->extents[map->extent_count - 1];
        if (last->offset + last->size == offset && last->address + last->size == address) {
            last->size += size;
            return;
        }
    }
    if (map->extent_count < MAX_PAGE_MAP_EXTENTS)
        map->extents[map->extent_count++] = (__typeof__(*map->extents)){offset, address, size};
}

static void find_extents(struct core *core, struct page_map *map)
{
    map->extent_count = 0;
    memset(core->last_walk, 0, sizeof core->last_walk);
    uint64_t end = (map->end_of_ram >> PAGE_BITS) * map->entry_size;
    for (uint64_t offset = 0, size; offset < end && !core->bad; offset += size) {
        uint64_t address = translate(core, core->array + offset, &size);
        if (address)
            add_extent(map, offset, address - core->start_of_ram, size);
    }
}

static int count_levels(struct core *core)
{
    core->bad |= read_note(core, "\nPAGESIZE=", 10) != 1 << PAGE_BITS;
#ifdef __aarch64__
    /* Addresses of 52 bits have entries of another form. */
    core->bad |= read_note(core, "\nNUMBER(TCR_EL1_T1SZ)=", 16) != 64 - 48;
    return 4;
#else
    return read_note(core, "\nNUMBER(pgtable_l5_enabled)=", 10) ? 5 : 4;
#endif
}

static void find_ram(struct core *core, struct page_map *map)
{
    uint64_t start = UINT64_MAX, end = 0;
    for (const Elf64_Phdr *one = core->segments; one < core->segments + core->segment_count; one++) {
        if (is_ram(one)) {
            start = MIN(start, one->p_paddr);
            if (one->p_paddr + one->p_memsz > end)
                end = one->p_paddr + one->p_memsz;
        }
    }
    /* A VMM may keep the first pages for itself. */
    core->start_of_ram = start - start % GIB;
    map->end_of_ram = end - core->start_of_ram;
}

static void find_array(struct core *core, const struct page_map *map)
{
    /* Each section of memory points at the whole array, with flags in the low bits. */
    uint64_t sections = read_word(core, read_note(core, "\nSYMBOL(mem_section)=", 16), false);
    uint64_t first = core->start_of_ram >> read_note(core, "\nNUMBER(SECTION_SIZE_BITS)=", 10);
    uint64_t at = first * read_note(core, "\nSIZE(mem_section)=", 10);
    core->bad |= at >= 1 << PAGE_BITS;
    at += read_note(core, "\nOFFSET(mem_section.section_mem_map)=", 10);
    core->array = read_word(core, sections + at, false) >> PAGE_BITS << PAGE_BITS;
    core->array += (core->start_of_ram >> PAGE_BITS) * map->entry_size;
    /* Without CONFIG_SPARSEMEM_VMEMMAP each section has an array of its own, in a segment of RAM. */
    for (const Elf64_Phdr *one = core->segments; one < core->segments + core->segment_count; one++)
        core->bad |= is_ram(one) && core->array - one->p_vaddr < one->p_memsz;
}

static void read_layout(struct core *core, struct page_map *map)
{
    map->entry_size = (uint32_t)read_note(core, "\nSIZE(page)=", 10);
    map->type = (uint32_t)read_note(core, "\nOFFSET(page._mapcount)=", 10);
    map->order = (uint32_t)read_note(core, "\nOFFSET(page.private)=", 10);
    map->references = (uint32_t)read_note(core, "\nOFFSET(page._refcount)=", 10);
    map->compound_head = (uint32_t)read_note(core, "\nOFFSET(page.compound_head)=", 10);
    map->free_type = (uint32_t)read_note(core, "\nNUMBER(PAGE_BUDDY_MAPCOUNT_VALUE)=", 10);
    core->top_table = read_note(core, TOP_TABLE, 16);
    core->levels = count_levels(core);
    find_ram(core, map);
    find_array(core, map);
}

const struct page_map *page_map(void)
{
    static struct page_map map;
    static struct core core;
    static bool is_opened;
    if (!is_opened) {
        is_opened = true;
        core.fd = openat(kept.proc, "kcore", O_RDONLY | O_CLOEXEC);
        core.bad = !read_headers(&core);
        if (!core.bad)
            read_layout(&core, &map);
    }
    /* Each time, since a guest can have its kernel move the parts that describe huge pages. */
    find_extents(&core, &map);
    return &map;
}
