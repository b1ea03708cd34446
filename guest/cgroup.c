#include "cgroup.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#define ROOT "/sys/fs/cgroup"
#define PARENT "aenv"
#define MAX_SPARES 4
#define REMOVALS_A_TURN 4

static int root = -1;
/* A memory cgroup is slow to make, and outlives its removal while it has cached pages. So they are reused,
 * but only as they were made: `changes` reports every write to one, and that begins a new generation. */
static struct cgroup *spares[MAX_SPARES];
static size_t spare_count;
static int changes = -1;
static unsigned generation;
/* Those that cannot be removed yet, since processes are left in them. */
static struct cgroup *lingering, **lingering_end = &lingering;

static void make_parent(void)
{
    if (mkdirat(root, PARENT, 0755) == 0) {
        write_text(root, "cgroup.subtree_control", "+memory");
        write_text(root, PARENT "/cgroup.subtree_control", "+memory");
    }
}

static void remove_or_keep(struct cgroup *cgroup)
{
    close_if_open(&cgroup->fd);
    close_if_open(&cgroup->events);
    close_if_open(&cgroup->memory_events);
    if (unlinkat(root, cgroup->path, AT_REMOVEDIR) == 0 || errno != EBUSY) {
        free(cgroup);
        return;
    }
    cgroup->next = NULL;
    *lingering_end = cgroup;
    lingering_end = &cgroup->next;
}

static void remove_some_lingering(void)
{
    struct cgroup **end = lingering_end;
    for (int turn = 0; lingering && turn < REMOVALS_A_TURN; turn++) {
        struct cgroup *cgroup = lingering;
        bool was_last = &cgroup->next == end;
        if (!(lingering = cgroup->next))
            lingering_end = &lingering;
        remove_or_keep(cgroup);
        if (was_last)
            return;
    }
}

/* Reads one count from a file with lines of "name count". -1 if the guest has removed the cgroup. */
static long read_count(int file, const char *name)
{
    char text[256] = "";
    pread(file, text, sizeof text - 1, 0);
    const char *line = strstr(text, name);
    return line ? strtol(line + strlen(name), NULL, 10) : -1;
}

static bool is_empty(const struct cgroup *cgroup)
{
    return read_count(cgroup->events, "populated ") == 0;
}

static bool ran_out_of_memory(const struct cgroup *cgroup)
{
    return read_count(cgroup->memory_events, "oom_kill ") > 0;
}

static struct cgroup *make(void)
{
    static unsigned count;
    struct cgroup *cgroup = calloc(1, sizeof *cgroup);
    if (!cgroup)
        return NULL;
    make_parent();
    do
        snprintf(cgroup->path, sizeof cgroup->path, PARENT "/%u", ++count);
    while (mkdirat(root, cgroup->path, 0755) < 0 && errno == EEXIST);
    cgroup->fd = openat(root, cgroup->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    cgroup->events = openat(cgroup->fd, "cgroup.events", O_RDONLY | O_CLOEXEC);
    cgroup->memory_events = openat(cgroup->fd, "memory.events", O_RDONLY | O_CLOEXEC);
    if (faccessat(cgroup->fd, "cgroup.kill", F_OK, 0) < 0) { /* It came with Linux 5.14. */
        remove_or_keep(cgroup);
        return NULL;
    }
    char path[sizeof ROOT + sizeof cgroup->path];
    snprintf(path, sizeof path, ROOT "/%s", cgroup->path);
    cgroup->generation = generation;
    if (inotify_add_watch(changes, path, IN_CLOSE_WRITE | IN_CREATE | IN_ATTRIB) < 0)
        generation++;
    return cgroup;
}

static void notice_changes(void)
{
    _Alignas(struct inotify_event) char events[1024];
    for (ssize_t got; (got = read(changes, events, sizeof events)) > 0;) {
        for (const char *at = events; at < events + got;) {
            const struct inotify_event *event = (const void *)at;
            generation += !(event->mask & IN_IGNORED); /* That one comes with a removal. */
            at += sizeof *event + event->len;
        }
    }
}

struct cgroup *cgroup_take(void)
{
    notice_changes();
    while (spare_count > 0) {
        struct cgroup *cgroup = spares[--spare_count];
        if (cgroup->generation == generation && is_empty(cgroup))
            return cgroup;
        remove_or_keep(cgroup);
    }
    return make();
}

void cgroups_start(void)
{
    root = open(ROOT, O_PATH | O_CLOEXEC);
    changes = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    cgroup_release(cgroup_take()); /* The first command of every sandbox then finds a spare. */
}

void cgroup_kill(struct cgroup *cgroup)
{
    if (cgroup) {
        cgroup->killed = true;
        write_text(cgroup->fd, "cgroup.kill", "1");
    }
}

bool cgroup_release(struct cgroup *cgroup)
{
    if (!cgroup)
        return false;
    remove_some_lingering();
    bool out_of_memory = ran_out_of_memory(cgroup);
    /* Some kernels kill every process that is born into a cgroup that was once killed. */
    bool is_used = cgroup->killed || out_of_memory || !is_empty(cgroup);
    if (is_used || spare_count == MAX_SPARES)
        remove_or_keep(cgroup);
    else
        spares[spare_count++] = cgroup;
    return out_of_memory;
}

bool cgroup_add(struct cgroup *cgroup, pid_t pid)
{
    char text[16];
    snprintf(text, sizeof text, "%d", pid);
    return cgroup && write_text(cgroup->fd, "cgroup.procs", text) == 0;
}

bool cgroup_is_untouched_with(const struct cgroup *cgroup, pid_t pid)
{
    char *members = cgroup ? read_text(cgroup->fd, "cgroup.procs") : NULL, *rest;
    bool is_alone = members && strtol(members, &rest, 10) == pid && strcmp(rest, "\n") == 0;
    free(members);
    return is_alone && !ran_out_of_memory(cgroup);
}

void cgroup_signal_except(const struct cgroup *cgroup, pid_t spared, int number)
{
    char *members = cgroup ? read_text(cgroup->fd, "cgroup.procs") : NULL, *rest = members;
    for (long pid; rest && (pid = strtol(rest, &rest, 10)) > 0;)
        if (pid != spared)
            kill((pid_t)pid, number);
    free(members);
}
