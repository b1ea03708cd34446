/* A cgroup for each command: it holds all of its descendants, and counts those that ran out of memory. */
#pragma once

#include "util.h"

struct cgroup {
    struct cgroup *next;
    int fd;
    /* Kept open, because every command reads them. */
    int events, memory_events;
    unsigned generation;
    bool killed;
    char path[sizeof "aenv/4294967295"];
};

/* Call it once /sys/fs/cgroup is mounted. */
void cgroups_start(void);
/* Returns an empty cgroup. NULL if the guest cannot have one; the other functions then do nothing. */
struct cgroup *cgroup_take(void);
void cgroup_kill(struct cgroup *cgroup);
/* Lets it go; the processes in it live on. Returns whether the kernel has killed one for lack of memory. */
bool cgroup_release(struct cgroup *cgroup);

/* Moves a process into it, which can take milliseconds. */
bool cgroup_add(struct cgroup *cgroup, pid_t pid);
/* Whether it holds that process alone, and none has run out of memory in it. */
bool cgroup_is_untouched_with(const struct cgroup *cgroup, pid_t pid);
void cgroup_signal_except(const struct cgroup *cgroup, pid_t spared, int number);
