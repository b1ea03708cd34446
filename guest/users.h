/* Users and groups, from the image's /etc/passwd and /etc/group, by Docker's rules. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#define MAX_GROUPS 256
#define NAME_SIZE 256

struct user {
    uid_t uid;
    gid_t gid;
    char name[NAME_SIZE]; /* Empty for a number that the image does not list. */
    char home[512], shell[256];
    size_t group_count;
    gid_t groups[MAX_GROUPS];
};

/* `spec` is "name|uid[:group|gid]"; without a name it means root. */
bool user_resolve(const char *spec, struct user *user);
/* The name of `id` in the text of either file, which may be NULL; the number itself if it has none. */
void name_of_id(const char *table, unsigned id, char name[NAME_SIZE]);
