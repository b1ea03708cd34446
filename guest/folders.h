/* Shared folders. Each is a FUSE mount, whose requests the main loop passes to the host with their paths.
 * A request stays here until it is answered, and a new session gets it again. */
#pragma once

#include "events.h"
#include "folder_nodes.h"
#include "frame.h"

struct open_file;

struct folder {
    struct folder *next;
    uint64_t key;    /* The host gives equal keys to mounts that may stand for each other. */
    uint32_t number; /* Its place in the host's list. */
    bool is_file, read_only;
    bool is_mounted, is_dropped;
    struct endpoint device;
    struct nodes nodes;
    struct open_file *open_files;
    char target[];
};

/* All that have a mount or are to get one, parents first. Only folder_mounts.c takes any off the list. */
extern struct folder *folders;

/* Sees each frame as it arrives, and returns true for one that needs nothing more. */
bool folders_take(const struct message *frame);
void folders_end_session(void);
/* Passes on what the kernel asks. True if it should run again at once. */
bool folders_pump(void);
