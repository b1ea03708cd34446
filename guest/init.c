/* Runs the image's own init as PID 1 of a PID namespace, which commands then join. */
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <unistd.h>

#include "blocking.h"
#include "execute.h"
#include "system.h"

static pid_t init_pid;
static int outer_namespace = -1, inner_namespace = -1;

static void become_init(const char **argv)
{
    static const char *const ENVIRONMENT[] = {"container=aenv", "PATH=" DEFAULT_PATH, NULL};
    setsid();
    /* Init shares the agent's mounts, so file calls see what commands see. Only /proc must change. */
    if (umount2("/proc", MNT_DETACH) == 0 &&
        mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) == 0)
        errno = execute(argv, ENVIRONMENT);
}

struct failure init_start(const char **argv)
{
    outer_namespace = openat(kept.proc, "self/ns/pid", O_RDONLY | O_CLOEXEC);
    if (outer_namespace < 0 || unshare(CLONE_NEWPID) < 0)
        return FAILURE(errno, "make a PID namespace");
    volatile int error = 0;
    pid_t pid = vfork();
    if (pid == 0) {
        become_init(argv);
        error = errno;
        _exit(127);
    }
    if (pid < 0)
        error = errno;
    if (!error)
        error =
            error_of(inner_namespace = openat(kept.proc, "self/ns/pid_for_children", O_RDONLY | O_CLOEXEC));
    must(setns(outer_namespace, CLONE_NEWPID), "return to the agent's PID namespace");
    if (!error)
        init_pid = pid;
    return FAILURE(error, "run the image's init");
}

void init_enter(void)
{
    if (init_pid)
        must(setns(inner_namespace, CLONE_NEWPID), "enter init's PID namespace");
}

/* The agent cannot stay: the kernel refuses new threads to a process whose children are born elsewhere. */
void init_leave(void)
{
    if (init_pid)
        must(setns(outer_namespace, CLONE_NEWPID), "return to the agent's PID namespace");
}

static void sync_all(void *unused)
{
    (void)unused;
    sync();
}

void init_notice_exit(pid_t pid)
{
    if (pid != init_pid)
        return;
    /* No process can run without it. A reboot ends the VMM under both drivers; a power-off does not. */
    call_blocking(sync_all, NULL);
    reboot(RB_AUTOBOOT);
}
