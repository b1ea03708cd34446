/* Turns a command into a running process. */
#pragma once

#include "users.h"
#include "util.h"

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
#define ADDED_VARIABLES 3

struct launch {
    const char **argv;
    const char **envp; /* With room for ADDED_VARIABLES more. */
    const char *user, *cwd;
    int stdio[3];
    bool terminal;
    /* The result: the pid as the agent sees it, and as the sandbox's processes do. */
    pid_t pid, inner_pid;
};

struct failure launch_process(struct launch *launch);

/* For the child of a vfork. `execute` searches the PATH of `envp`, and returns only an error. */
void unblock_signals(void);
int execute(const char *const *argv, const char *const *envp);
