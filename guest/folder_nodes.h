/* Where each file that the kernel knows in a shared folder was last seen. The host keeps no such table, so
 * any node can serve a guest that a snapshot has brought. */
#pragma once

#include <limits.h>
#include <stdint.h>

#include "util.h"

struct nodes {
    void *tree;
};

/* The kernel has been told of the node once more, under this name. */
int nodes_add(struct nodes *nodes, uint64_t id, uint64_t parent, const char *name);
void nodes_move(struct nodes *nodes, uint64_t id, uint64_t parent, const char *name);
void nodes_forget(struct nodes *nodes, uint64_t id, uint64_t count);
void nodes_clear(struct nodes *nodes);
/* Returns a path from the folder's top, which lies in `space`. The top's is empty. So is one that cannot be
 * told, and the host then finds another file there than the node. */
const char *nodes_path(struct nodes *nodes, uint64_t id, char space[PATH_MAX]);
