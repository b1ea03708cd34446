#include "requests.h"

#include <stdlib.h>
#include <string.h>

#include "cache.h"
#include "confine.h"
#include "folder_mounts.h"
#include "job.h"
#include "page_map.h"
#include "port.h"
#include "process.h"
#include "seal.h"
#include "shells.h"
#include "spawn.h"
#include "system.h"
#include "task.h"

static void ping(uint32_t channel, struct cursor *request)
{
    (void)request;
    channel_send_end(channel, SUCCESS);
}

static void setup(uint32_t channel, struct cursor *request)
{
    channel_send_end(channel, system_setup(request));
}

static void refresh(uint32_t channel, struct cursor *request)
{
    struct identity identity;
    take_bytes(request, &identity, sizeof identity);
    channel_send_end(channel, request->bad ? FAILURE(EBADMSG, "agent") : identity_apply(&identity));
}

static void confine(uint32_t channel, struct cursor *request)
{
    channel_send_end(channel, confine_set(request));
}

static void private_addresses(uint32_t channel, struct cursor *request)
{
    channel_send_end(channel, network_set_private(request));
}

static void memory(uint32_t channel, struct cursor *request)
{
    (void)request;
    uint64_t surplus = cache_surplus();
    const struct page_map *map = page_map();
    size_t size = offsetof(struct page_map, extents) + map->extent_count * sizeof *map->extents;
    uint8_t *answer = malloc(sizeof surplus + size);
    if (answer)
        memcpy(mempcpy(answer, &surplus, sizeof surplus), map, size);
    task_answer(channel, answer, sizeof surplus + size);
}

/* An operation either runs in the main loop or, if it may block, as a task on a thread of its own.
 *
 * A new one goes at the end, here and in wire.py's Op. Old agents live on in snapshots and skip the fields
 * and flags that they do not know, so an operation never changes: one that does more gets a new number. */
static const struct {
    void (*direct)(uint32_t channel, struct cursor *request);
    task_function *task;
    bool takes_input;
} OPERATIONS[] = {
    [1] = {.direct = ping},                             /* PING */
    [2] = {.direct = setup},                            /* SETUP */
    [3] = {.direct = refresh},                          /* REFRESH */
    [4] = {.direct = process_spawn},                    /* SPAWN */
    [5] = {.direct = process_attach},                   /* ATTACH */
    [6] = {.direct = processes_list},                   /* PROCESSES */
    [7] = {.direct = port_dial},                        /* DIAL */
    [8] = {.task = machine_sync},                       /* SYNC */
    [9] = {.task = machine_drop_caches},                /* DROP_CACHES */
    [10] = {.task = machine_metrics},                   /* METRICS */
    [11] = {.task = machine_user},                      /* USER */
    [12] = {.task = entry_stat},                        /* STAT */
    [13] = {.task = entry_list},                        /* LIST */
    [14] = {.task = file_mkdir},                        /* MKDIR */
    [15] = {.task = file_rename},                       /* RENAME */
    [16] = {.task = file_remove},                       /* REMOVE */
    [17] = {.task = file_symlink},                      /* SYMLINK */
    [18] = {.task = file_change},                       /* CHANGE */
    [19] = {.task = file_set_xattr},                    /* SET_XATTR */
    [20] = {.task = file_remove_xattr},                 /* REMOVE_XATTR */
    [21] = {.task = file_read},                         /* READ */
    [22] = {.task = file_write, .takes_input = true},   /* WRITE */
    [23] = {.task = watch_folder, .takes_input = true}, /* WATCH */
    [24] = {.task = entry_inodes},                      /* INODES */
    [25] = {.task = file_link},                         /* LINK */
    [26] = {.task = file_mknod},                        /* MKNOD */
    [27] = {.task = mount_attach},                      /* MOUNT */
    [28] = {.task = mount_detach},                      /* UNMOUNT */
    [29] = {.direct = process_start},                   /* START */
    [30] = {.direct = process_follow},                  /* FOLLOW */
    [31] = {.direct = commands_list},                   /* COMMANDS */
    [32] = {.direct = commands_mark_read},              /* MARK_READ */
    [33] = {.task = seal_end_processes},                /* END_PROCESSES */
    [34] = {.task = seal_mount_table},                  /* MOUNT_TABLE */
    [35] = {.task = seal_unlock},                       /* UNLOCK */
    [36] = {.direct = shells_step},                     /* STEP */
    [37] = {.direct = shells_list},                     /* SHELLS */
    [38] = {.direct = shells_close},                    /* CLOSE_SHELL */
    [39] = {.direct = confine},                         /* CONFINE */
    [40] = {.task = batch_write, .takes_input = true},  /* WRITE_BATCH */
    [41] = {.task = batch_read},                        /* READ_BATCH */
    [42] = {.direct = memory},                          /* MEMORY */
    [43] = {.task = cache_keep},                        /* KEEP_CACHE */
    [44] = {.task = cache_trim},                        /* TRIM_CACHE */
    [45] = {.direct = private_addresses},               /* PRIVATE_ADDRESSES */
    [46] = {.direct = folders_mount},                   /* FOLDERS */
    [47] = {.task = volume_mount},                      /* MOUNT_VOLUME */
    [48] = {.task = volume_flush},                      /* FLUSH_VOLUME */
};

uint8_t requests_last_operation(void)
{
    _Static_assert(COUNT(OPERATIONS) - 1 <= UINT8_MAX, "the welcome has one byte for it");
    return COUNT(OPERATIONS) - 1;
}

static void open_channel(uint32_t channel, uint16_t operation, struct cursor *request)
{
    if (operation == 0 || operation >= COUNT(OPERATIONS))
        channel_send_end(channel, FAILURE(ENOSYS, "agent"));
    else if (OPERATIONS[operation].direct)
        OPERATIONS[operation].direct(channel, request);
    else
        task_start(channel, OPERATIONS[operation].task, request, OPERATIONS[operation].takes_input);
}

void requests_handle(const struct header *header, struct cursor *payload)
{
    if (header->type == FRAME_OPEN)
        open_channel(header->channel, header->detail, payload);
    else if (header->type == FRAME_SIGNAL)
        process_signal(payload);
    else if (header->type == FRAME_RESIZE)
        process_resize(payload);
    else
        channel_handle(header, payload);
}
