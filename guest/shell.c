#include "shell.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
/* The wait after an interruption doubles each time, so a shell has 6.3 s in all to come back. */
#define FIRST_PATIENCE_NS (NS_PER_SECOND / 10)
#define MAX_INTERRUPTIONS 6
#define LARGER_FIFO (256 << 10)
#define CANNOT_RUN 126
#define EXITED_WITH(status) ((status) << 8)

static int open_input(struct shell *shell, int *far)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return errno;
    *far = ends[0];
    int error = endpoint_open(&shell->input, ends[1], EPOLLOUT);
    if (!error && (fcntl(ends[1], F_SETPIPE_SZ, PAGE) < 0 || fcntl(ends[1], F_SETFL, O_NONBLOCK) < 0))
        error = errno;
    shell->input.writable = true;
    return error;
}

/* launch_process adds variables that live only during the call, so it gets an array of its own. */
static struct failure launch_with_copy(struct launch *launch)
{
    size_t count = 0;
    while (launch->envp[count])
        count++;
    const char **envp = calloc(count + ADDED_VARIABLES + 1, sizeof *envp);
    if (!envp)
        return FAILURE(ENOMEM, "agent");
    launch->envp = memcpy(envp, launch->envp, count * sizeof *envp);
    struct failure failure = launch_process(launch);
    free(envp);
    return failure;
}

/* Returns whether a process in its cgroup has run out of memory. */
static bool forget_process(struct shell *shell)
{
    bool out_of_memory = cgroup_release(shell->cgroup);
    shell->cgroup = NULL;
    shell->pid = shell->inner_pid = 0;
    endpoint_close(&shell->input);
    return out_of_memory;
}

struct failure shell_start(struct shell *shell, const struct spawn_request *request)
{
    struct launch launch = request->launch;
    if (!(launch.argv = scripts_choose_shell(&shell->scripts)))
        return FAILURE(ENOENT, "shell");
    shell->cgroup = cgroup_take();
    launch.cgroup = shell->cgroup ? shell->cgroup->fd : -1;
    launch.stdio[STDIN_FILENO] = -1;
    launch.stdio[STDOUT_FILENO] = launch.stdio[STDERR_FILENO] = kept.null; /* For its prompts. */
    int error = open_input(shell, &launch.stdio[STDIN_FILENO]);
    struct failure failure = error ? FAILURE(error, "spawn") : launch_with_copy(&launch);
    close_if_open(&launch.stdio[STDIN_FILENO]);
    if (failure.error) {
        forget_process(shell);
        return failure;
    }
    shell->pid = launch.pid;
    shell->inner_pid = launch.inner_pid;
    shell->is_new = true;
    return SUCCESS;
}

/* Kills the shell and what the current step has started. shell_note_exit follows. */
static void kill_shell(struct shell *shell)
{
    kill(shell->cgroup ? shell->pid : -shell->pid, SIGKILL);
    cgroup_kill(shell->cgroup);
    endpoint_close(&shell->input);
}

/* Leaves the step's processes behind in their cgroup. A move is slow, so the shell stays where it can. */
static void part_from_step(struct shell *shell, bool kill_it)
{
    if (cgroup_is_untouched_with(shell->cgroup, shell->pid))
        return;
    struct cgroup *next = cgroup_take();
    if (!shell->cgroup || !cgroup_add(next, shell->pid)) {
        cgroup_release(next);
        if (kill_it)
            kill_shell(shell);
        return;
    }
    if (kill_it)
        cgroup_kill(shell->cgroup);
    if (cgroup_release(shell->cgroup))
        shell->current->exit_flags |= EXIT_OUT_OF_MEMORY;
    shell->cgroup = next;
}

static void end_step(struct step *step, int wait_status)
{
    int status = step->interrupted_by ? step->interrupted_by : wait_status;
    process_note_exit(step->process, (uint32_t)status, step->exit_flags);
    spawn_request_free(&step->request);
    free(step);
}

static void end_current(struct shell *shell, int wait_status)
{
    int signal = shell->current->interrupted_by ? shell->current->interrupted_by : WTERMSIG(wait_status);
    shell->scripts.last_status = signal ? 128 + signal : WEXITSTATUS(wait_status);
    endpoint_close(&shell->patience);
    shell->interruptions = 0;
    end_step(shell->current, wait_status);
    shell->current = NULL;
}

static void close_outputs(struct step *step)
{
    for (size_t i = 0; i < COUNT(step->process->job.outputs); i++)
        endpoint_close(&step->process->job.outputs[i].endpoint);
}

static void refuse_current(struct shell *shell, const char *reason)
{
    int far = -1;
    close_outputs(shell->current);
    enum stream stream = shell->current->merged ? STREAM_STDOUT : STREAM_STDERR;
    job_pipe_output(&shell->current->process->job, stream, &far);
    dprintf(far, "aenv: the shell '%s' cannot run the step: %s\n", shell->name, reason);
    close_if_open(&far);
    end_current(shell, EXITED_WITH(CANNOT_RUN));
}

static void send_line(struct shell *shell, enum line line)
{
    /* It fails only if the shell has closed its input, and so is ending. */
    if (scripts_send(&shell->scripts, shell->input.fd, line) == 0)
        shell->sent = line;
    shell->input.writable = false;
}

static int open_output(struct shell *shell, enum stream stream, int fd)
{
    struct output *output = &shell->current->process->job.outputs[stream];
    output->stream = stream;
    return endpoint_open(&output->endpoint, scripts_open_output(&shell->scripts, fd), EPOLLIN);
}

static int prepare_current(struct shell *shell, bool needs_setup)
{
    const struct launch *launch = &shell->current->request.launch;
    const char *const *text = launch->argv;
    while (text[1])
        text++;
    shell->scripts.merged = shell->current->merged;
    shell->scripts.signalled = false;
    int error = scripts_write_step(&shell->scripts, *text);
    if (!error)
        error = open_output(shell, STREAM_STDOUT, STDOUT_FILENO);
    if (!error && !shell->current->merged)
        error = open_output(shell, STREAM_STDERR, STDERR_FILENO);
    if (!error && needs_setup)
        error = scripts_write_setup(&shell->scripts, shell->is_new, launch->envp, shell->known_variables);
    return error;
}

static void begin_next(struct shell *shell)
{
    struct step *step = shell->current = shell->waiting;
    shell->waiting = step->next;
    step->exit_flags |= shell->lost ? EXIT_SHELL_LOST : 0;
    shell->lost = false;
    int error = shell->pid ? 0 : shell_start(shell, &step->request).error;
    bool needs_setup = shell->is_new || variables_differ(step->request.launch.envp, shell->known_variables);
    if (error || (error = prepare_current(shell, needs_setup))) {
        refuse_current(shell, strerror(error));
        return;
    }
    step->exit_flags |= shell->is_new ? EXIT_NEW_SHELL : 0;
    shell->is_new = false;
    shell->sent = LINE_SETUP;
    send_line(shell, needs_setup ? LINE_SETUP : LINE_RUN);
}

static void remember_variables(struct shell *shell)
{
    const char *const *envp = shell->current->request.launch.envp;
    if (shell->known_variables && !variables_differ(envp, shell->known_variables))
        return;
    size_t count = 0, size = 0;
    for (; envp[count]; count++)
        size += strlen(envp[count]) + 1;
    const char **copy = calloc(1, (count + 1) * sizeof *copy + size);
    if (!copy)
        return;
    char *end = (char *)(copy + count + 1);
    for (size_t i = 0; i < count; i++) {
        copy[i] = end;
        end = stpcpy(end, envp[i]) + 1;
    }
    free(shell->known_variables);
    shell->known_variables = copy;
}

static void read_report(struct shell *shell)
{
    int status = scripts_read_status(&shell->scripts);
    if (status >= 0) {
        remember_variables(shell);
        part_from_step(shell, shell->current->interrupted_by);
        if (shell->input.fd >= 0)
            end_current(shell, EXITED_WITH(status));
    } else if (shell->current->interrupted_by) {
        send_line(shell, LINE_REPORT); /* A signal that came late has discarded the line. */
    } else {
        kill_shell(shell);
    }
}

static bool is_computing(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof path, "%d/stat", pid);
    char *stat = read_text(kept.proc, path), *after_name = stat ? strrchr(stat, ')') : NULL;
    bool running = after_name && strncmp(after_name, ") R", 3) == 0;
    free(stat);
    return running;
}

/* SIGINT stops a command that waits for `$(…)`, which must not go on with half of its arguments. The trap
 * stops bash, which goes on after SIGINT unless its child has died of that signal.
 *
 * Ash jumps out of its handler of SIGINT, and hangs if the C library held a lock. So while it computes it
 * first gets only the trap, which runs between commands. Its children live on until then, or the next try. */
static void interrupt(struct shell *shell)
{
    if (shell->interruptions == MAX_INTERRUPTIONS) {
        kill_shell(shell);
        return;
    }
    scripts_remove_step(&shell->scripts);
    bool has_trap = shell->sent != LINE_SETUP;
    bool only_trap = has_trap && !shell->scripts.bash && !shell->interruptions && is_computing(shell->pid);
    if (has_trap) {
        if (!only_trap)
            kill(shell->pid, SIGINT);
        kill(shell->pid, INTERRUPT_SIGNAL);
        shell->scripts.signalled = true;
        shell->sent = LINE_RUN; /* A whole report after the signals shows that none is pending. */
    }
    kill(shell->pid, SIGCONT);
    if (!only_trap)
        part_from_step(shell, true);
    /* A shell that says "Killed" must not have to wait for a slow listener. */
    for (size_t i = 0; i < COUNT(shell->current->process->job.outputs); i++)
        fcntl(shell->current->process->job.outputs[i].endpoint.fd, F_SETPIPE_SZ, LARGER_FIFO);

    long long wait_ns = (long long)FIRST_PATIENCE_NS << shell->interruptions++;
    struct itimerspec once = {.it_value = {wait_ns / NS_PER_SECOND, wait_ns % NS_PER_SECOND}};
    if (endpoint_open(&shell->patience, timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), EPOLLIN) == 0)
        timerfd_settime(shell->patience.fd, 0, &once, NULL);
}

/* A pipe whose reader has gone is reported as both readable and writable. */
static bool wants_line(const struct shell *shell)
{
    return shell->input.writable && !shell->input.readable;
}

void shell_advance(struct shell *shell)
{
    if (shell->current && wants_line(shell)) {
        if (shell->sent == LINE_EMPTY)
            read_report(shell);
        else if (shell->sent == LINE_SETUP && !shell->current->interrupted_by)
            send_line(shell, LINE_RUN);
        else
            send_line(shell, shell->sent == LINE_REPORT ? LINE_EMPTY : LINE_REPORT);
    }
    if (shell->patience.readable) {
        endpoint_close(&shell->patience);
        interrupt(shell);
    }
    while (!shell->current && shell->waiting)
        begin_next(shell);
}

void shell_add(struct shell *shell, struct step *step)
{
    struct step **last = &shell->waiting;
    while (*last)
        last = &(*last)->next;
    *last = step;
    shell_advance(shell);
}

void shell_signal(struct shell *shell, struct step *step, int number)
{
    if (number != SIGHUP && number != SIGINT && number != SIGQUIT && number != SIGTERM && number != SIGKILL) {
        if (step == shell->current)
            cgroup_signal_except(shell->cgroup, shell->pid, number);
        return;
    }
    step->interrupted_by = number;
    if (step != shell->current) {
        struct step **place = &shell->waiting;
        while (*place != step)
            place = &(*place)->next;
        *place = step->next;
        end_step(step, number);
    } else if (shell->interruptions == 0) {
        interrupt(shell);
    }
}

static bool has_begun_current(const struct shell *shell)
{
    int unread = 0;
    ioctl(shell->input.fd, FIONREAD, &unread);
    return shell->sent != LINE_SETUP && !(shell->sent == LINE_RUN && unread > 0);
}

void shell_note_exit(struct shell *shell, int wait_status)
{
    struct step *step = shell->current;
    bool ran = step && (step->interrupted_by || has_begun_current(shell));
    if (step && step->interrupted_by)
        cgroup_kill(shell->cgroup);
    bool out_of_memory = forget_process(shell);
    shell->lost = !step;
    if (!step)
        return;
    step->exit_flags |= EXIT_SHELL_LOST;
    if (ran) {
        step->exit_flags |= out_of_memory ? EXIT_OUT_OF_MEMORY : 0;
        end_current(shell, wait_status);
    } else if (step->exit_flags & EXIT_NEW_SHELL) {
        refuse_current(shell, "it has ended at its start");
    } else { /* It was dying already, so the step goes to its successor. */
        close_outputs(step);
        step->next = shell->waiting;
        shell->waiting = step;
        shell->current = NULL;
    }
}

void shell_destroy(struct shell *shell)
{
    if (shell->pid)
        kill_shell(shell);
    forget_process(shell);
    while (shell->current || shell->waiting) {
        if (!shell->current) {
            shell->current = shell->waiting;
            shell->waiting = shell->current->next;
        }
        shell->current->exit_flags |= EXIT_SHELL_LOST;
        end_current(shell, SIGKILL);
    }
    scripts_remove(&shell->scripts);
    free(shell->known_variables);
    free(shell->user);
    free(shell);
}
