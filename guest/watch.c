/* Reports changes below a folder, as records of an inotify mask and a relative name. A record with the
 * mask 0 is a mark: one when the watch stands, and one for each byte of input, after all earlier events. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "task.h"

#define EVENTS (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVED_FROM | IN_MOVED_TO)
#define ROOT_EVENTS (IN_DELETE_SELF | IN_MOVE_SELF)

struct folder {
    int descriptor;
    char *path;
};

struct watch {
    struct task *task;
    int inotify;
    bool recursive, announce;
    size_t root_length;
    struct folder *folders; /* By descriptor, which the kernel hands out in rising order. */
    size_t count, capacity;
};

static void put_event(struct watch *watch, uint32_t mask, const char *path)
{
    put_u32(watch->task, mask);
    put_string(watch->task, strlen(path) > watch->root_length ? path + watch->root_length + 1 : "");
}

static int compare(const void *descriptor, const void *folder)
{
    return *(const int *)descriptor - ((const struct folder *)folder)->descriptor;
}

static struct folder *find(struct watch *watch, int descriptor)
{
    return watch->count ? bsearch(&descriptor, watch->folders, watch->count, sizeof *watch->folders, compare)
                        : NULL;
}

static int add(struct watch *watch, const char *path, uint32_t flags)
{
    int descriptor =
        inotify_add_watch(watch->inotify, path, EVENTS | IN_ONLYDIR | IN_EXCL_UNLINK | IN_MASK_ADD | flags);
    if (descriptor < 0)
        return errno;
    if (find(watch, descriptor))
        return 0;
    if (watch->count == watch->capacity) {
        struct folder *grown = reallocarray(watch->folders, 2 * watch->capacity + 16, sizeof *grown);
        if (!grown)
            return ENOMEM;
        watch->folders = grown;
        watch->capacity = 2 * watch->capacity + 16;
    }
    char *copy = strdup(path);
    if (!copy)
        return ENOMEM;
    watch->folders[watch->count++] = (struct folder){descriptor, copy};
    return 0;
}

static int unless_gone(int error)
{
    return error == ENOENT || error == ENOTDIR ? 0 : error;
}

static int visit(void *context, const char *path, const struct stat *status)
{
    struct watch *watch = context;
    /* What was put in a new folder before its watch stood has caused no event. */
    if (watch->announce) {
        put_event(watch, IN_CREATE | (S_ISDIR(status->st_mode) ? IN_ISDIR : 0), path);
        if (S_ISREG(status->st_mode) && status->st_size > 0)
            put_event(watch, IN_MODIFY, path);
    }
    return S_ISDIR(status->st_mode) ? unless_gone(add(watch, path, IN_DONT_FOLLOW)) : 0;
}

static void forget(struct watch *watch, struct folder *folder)
{
    free(folder->path);
    memmove(folder, folder + 1, (size_t)(watch->folders + --watch->count - folder) * sizeof *folder);
}

static void forget_tree(struct watch *watch, const char *path)
{
    size_t length = strlen(path);
    for (size_t i = watch->count; i-- > 0;) {
        struct folder *folder = &watch->folders[i];
        if (strncmp(folder->path, path, length) == 0 &&
            (!folder->path[length] || folder->path[length] == '/')) {
            inotify_rm_watch(watch->inotify, folder->descriptor);
            forget(watch, folder);
        }
    }
}

static int handle(struct watch *watch, const struct inotify_event *event)
{
    if (event->mask & IN_Q_OVERFLOW)
        return EOVERFLOW;
    struct folder *folder = find(watch, event->wd);
    if (folder && event->mask & IN_IGNORED)
        forget(watch, folder);
    /* A subfolder's own events come a second time, with a name, from its parent. */
    if (!folder || event->mask & (IN_IGNORED | IN_UNMOUNT) ||
        (!event->len && folder->path[watch->root_length]))
        return 0;
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%s", folder->path, event->len ? event->name : "") >= (int)sizeof path)
        return ENAMETOOLONG;
    put_event(watch, event->mask, path);
    if (!watch->recursive || !(event->mask & IN_ISDIR))
        return 0;
    if (event->mask & IN_MOVED_FROM)
        forget_tree(watch, path);
    if (!(event->mask & (IN_CREATE | IN_MOVED_TO)))
        return 0;
    watch->announce = event->mask & IN_CREATE;
    int error = add(watch, path, IN_DONT_FOLLOW);
    return unless_gone(error ? error : walk(path, UINT32_MAX, visit, watch));
}

/* Takes only what is queued now, so that a mark is not held back by an endless storm of events. */
static int drain(struct watch *watch)
{
    _Alignas(struct inotify_event) char buffer[8192];
    int queued, error = error_of(ioctl(watch->inotify, FIONREAD, &queued));
    for (ssize_t size; !error && queued > 0; queued -= (int)size) {
        error = error_of(size = read(watch->inotify, buffer, sizeof buffer));
        for (ssize_t at = 0; !error && at < size;) {
            const struct inotify_event *event = (const void *)(buffer + at);
            error = handle(watch, event);
            at += (ssize_t)(sizeof *event + event->len);
        }
    }
    return error;
}

static int follow(struct watch *watch)
{
    struct pollfd sources[] = {{.fd = watch->task->input, .events = POLLIN},
                               {.fd = watch->inotify, .events = POLLIN}};
    put_event(watch, 0, "");
    int error = 0;
    while (!error && watch->count > 0 && !(error = task_flush(watch->task))) {
        if (poll(sources, COUNT(sources), -1) < 0 && errno != EINTR)
            return errno;
        char mark;
        if (sources[0].revents && read(sources[0].fd, &mark, 1) != 1)
            break;
        error = drain(watch);
        if (sources[0].revents)
            put_event(watch, 0, "");
    }
    return error;
}

int watch_folder(struct task *task, struct cursor *request)
{
    char path[PATH_MAX];
    struct watch watch = {.task = task, .root_length = strlcpy(path, take_string(request), sizeof path)};
    watch.recursive = take_u32(request);
    if (watch.root_length >= sizeof path)
        return ENAMETOOLONG;
    int error = error_of(watch.inotify = inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
    if (!error)
        error = add(&watch, path, ROOT_EVENTS);
    if (!error && watch.recursive)
        error = walk(path, UINT32_MAX, visit, &watch);
    if (!error)
        error = follow(&watch);
    close_if_open(&watch.inotify);
    for (size_t i = 0; i < watch.count; i++)
        free(watch.folders[i].path);
    free(watch.folders);
    return error;
}
