#include "launch.h"

#include <linux/sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "blocking.h"
#include "confine.h"
#include "execute.h"
#include "folders.h"
#include "system.h"
#include "users.h"

static void add_default(const char **envp, char *storage, const char *prefix, const char *value)
{
    if (!*value || find_variable(envp, prefix))
        return;
    stpcpy(stpcpy(storage, prefix), value);
    while (*envp)
        envp++;
    *envp = storage;
}

static struct failure become_command(const struct launch *launch, struct user *user)
{
    setsid();
    for (int fd = 0; fd < 3; fd++) {
        /* Opening /dev/stdout opens the pipe anew, which only its owner may do. */
        if (user->uid != 0 && launch->stdio[fd] != kept.null)
            fchown(launch->stdio[fd], user->uid, (gid_t)-1);
        if (dup2(launch->stdio[fd], fd) < 0)
            return FAILURE(errno, "spawn");
    }
    if (launch->terminal && ioctl(STDIN_FILENO, TIOCSCTTY, 0) < 0)
        return FAILURE(errno, "spawn");
    /* A copy of a shared folder's device would keep this process waiting for one that has been dropped. */
    if (folders)
        syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, 0);
    /* As root, like Docker: an image's WORKDIR need not be open to the user. */
    if (*launch->cwd && chdir(launch->cwd) < 0)
        return FAILURE(errno, "cwd");
    struct failure failure = confine_apply(user);
    if (failure.error)
        return failure;
    /* libc's wrappers would try to change every thread of the agent, whose memory this still is. */
    if (syscall(SYS_setgroups, user->group_count, user->groups) < 0 ||
        (user->gid != 0 && syscall(SYS_setgid, user->gid) < 0) ||
        (user->uid != 0 && syscall(SYS_setuid, user->uid) < 0))
        return FAILURE(errno, "spawn");
    return FAILURE(execute(launch->argv, launch->envp), "exec");
}

/* vfork through clone3, which libc lacks; a failure gives minus its errno. Moving the child into its cgroup
 * afterwards would take milliseconds. It runs on our stack, so the return address waits in a register. */
__attribute__((naked, noinline, returns_twice)) static long vfork_with(struct clone_args *arguments,
                                                                       size_t size)
{
#ifdef __aarch64__
    __asm__("mov x8, #435; svc #0; ret");
#else
    __asm__("pop %rdx; mov $435, %eax; syscall; push %rdx; ret");
#endif
}

static struct failure launch_now(struct launch *launch)
{
    struct user user;
    if (!user_resolve(launch->user, &user))
        return FAILURE(ENOENT, "user");
    char home[sizeof "HOME=" + sizeof user.home], names[2][sizeof "LOGNAME=" + sizeof user.name];
    add_default(launch->envp, home, "HOME=", user.home);
    add_default(launch->envp, names[0], "USER=", user.name);
    add_default(launch->envp, names[1], "LOGNAME=", user.name);

    /* The child writes these: it shares our memory, and we sleep, until it has executed or exited. */
    volatile struct failure failure = SUCCESS;
    volatile pid_t inner_pid = 0;
    init_enter();
    struct clone_args arguments = {
        .flags = CLONE_VM | CLONE_VFORK | CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = launch->cgroup};
    pid_t pid = launch->cgroup < 0 ? vfork() : (pid_t)vfork_with(&arguments, sizeof arguments);
    if (pid == 0) {
        inner_pid = getpid();
        failure = become_command(launch, &user);
        _exit(127);
    }
    if (pid < 0)
        failure = FAILURE(launch->cgroup < 0 ? errno : -pid, "spawn");
    init_leave();
    launch->pid = pid;
    launch->inner_pid = inner_pid;
    return failure;
}

struct attempt {
    struct launch *launch;
    struct failure failure;
};

static void attempt_launch(void *argument)
{
    struct attempt *attempt = argument;
    attempt->failure = launch_now(attempt->launch);
}

struct failure launch_process(struct launch *launch)
{
    struct attempt attempt = {launch, SUCCESS};
    int error = call_blocking(attempt_launch, &attempt);
    return error ? FAILURE(error, "spawn") : attempt.failure;
}
