/* A task is a request that may block. It runs on a thread of its own, behind a pair of pipes, so a slow
 * disk or a hung mount holds up nothing else. When the host loses interest, the pipes close. */
#pragma once

#include <limits.h>
#include <sys/stat.h>

#include "frame.h"
#include "util.h"

/* Without O_NONBLOCK, opening a FIFO would hold the thread for ever. */
#define OPEN_FLAGS (O_NONBLOCK | O_NOCTTY | O_CLOEXEC)

struct task {
    int input, output;
    int output_error;
    size_t buffered;
    uint8_t buffer[16 << 10];
};

typedef int task_function(struct task *task, struct cursor *request);

void task_start(uint32_t channel, task_function *function, const struct cursor *request, bool takes_input);
/* Sends an answer, which may be longer than a window, and frees it. NULL is answered with ENOMEM. */
void task_answer(uint32_t channel, uint8_t *answer, size_t size);

void put_bytes(struct task *task, const void *data, size_t size);
void put_u32(struct task *task, uint32_t value);
void put_u64(struct task *task, uint64_t value);
void put_string(struct task *task, const char *text);
/* Returns the first error that writing has met. */
int task_flush(struct task *task);

task_function machine_sync, machine_drop_caches, machine_metrics, machine_user;
task_function entry_stat, entry_list, entry_inodes;
task_function file_mkdir, file_rename, file_remove, file_symlink, file_link, file_mknod, file_change;
task_function file_set_xattr, file_remove_xattr, file_read, file_write, file_write_rest;
task_function batch_write, batch_read;
task_function mount_attach, mount_detach, volume_mount, volume_flush;
task_function watch_folder;

/* Calls `visit` for what is below `path`, parents first, without following links. It extends `path` as it
 * goes. Only the top folder's error and those of `visit` end the walk: the rest may change meanwhile. */
typedef int visitor(void *context, const char *path, const struct stat *status);
int walk(char path[PATH_MAX], uint32_t depth, visitor *visit, void *context);
