#include "folder_nodes.h"

#include <linux/fuse.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

struct node {
    uint64_t id; /* First, so that a pointer to an ID serves as a key. */
    uint64_t parent, lookups;
    char *name;
};

static int compare(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static struct node *find(struct nodes *nodes, uint64_t id)
{
    struct node **found = tfind(&id, &nodes->tree, compare);
    return found ? *found : NULL;
}

static void release(void *node)
{
    free(((struct node *)node)->name);
    free(node);
}

static int place(struct node *node, uint64_t parent, const char *name)
{
    char *copy = strdup(name);
    if (!copy)
        return ENOMEM;
    free(node->name);
    node->name = copy;
    node->parent = parent;
    return 0;
}

int nodes_add(struct nodes *nodes, uint64_t id, uint64_t parent, const char *name)
{
    struct node *node = find(nodes, id);
    if (node) {
        int error = place(node, parent, name);
        node->lookups += !error;
        return error;
    }
    if (!(node = malloc(sizeof *node)))
        return ENOMEM;
    *node = (struct node){.id = id, .lookups = 1};
    if (!place(node, parent, name) && tsearch(node, &nodes->tree, compare))
        return 0;
    release(node);
    return ENOMEM;
}

void nodes_move(struct nodes *nodes, uint64_t id, uint64_t parent, const char *name)
{
    struct node *node = find(nodes, id);
    if (node)
        place(node, parent, name);
}

void nodes_forget(struct nodes *nodes, uint64_t id, uint64_t count)
{
    struct node *node = find(nodes, id);
    if (node && (node->lookups -= MIN(count, node->lookups)) == 0) {
        tdelete(node, &nodes->tree, compare);
        release(node);
    }
}

void nodes_clear(struct nodes *nodes)
{
    tdestroy(nodes->tree, release);
    nodes->tree = NULL;
}

const char *nodes_path(struct nodes *nodes, uint64_t id, char space[PATH_MAX])
{
    char *start = space + PATH_MAX;
    for (char separator = 0; id != FUSE_ROOT_ID; separator = '/') {
        const struct node *node = find(nodes, id);
        size_t size = node ? strlen(node->name) : 0;
        if (!node || size >= (size_t)(start - space))
            return "";
        *--start = separator;
        memcpy(start -= size, node->name, size);
        id = node->parent;
    }
    return start == space + PATH_MAX ? "" : start;
}
