#include "script.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "blocking.h"

#define PATH_SIZE (sizeof(struct scripts) + sizeof "/exports")
#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

/* Empties a path that leads to no program. */
static void check_program(void *path)
{
    if (access(path, X_OK) < 0)
        *(char *)path = 0;
}

/* An interactive shell survives errors, and SIGINT takes it out of a loop of builtins, state intact. */
const char **scripts_choose_shell(struct scripts *scripts)
{
    static const char *const FOLDERS[] = {"/bin", "/usr/bin", "/usr/local/bin", "/busybox"};
    static char path[32];
    static const char *bash[] = {path, "--norc", "--noediting", "+m", "-i", NULL};
    static const char *sh[] = {path, "+m", "-i", NULL};
    for (size_t i = 0; i < 2 * COUNT(FOLDERS); i++) {
        scripts->bash = i < COUNT(FOLDERS);
        snprintf(path, sizeof path, "%s/%s", FOLDERS[i % COUNT(FOLDERS)], scripts->bash ? "bash" : "sh");
        if (!call_blocking(check_program, path) && *path)
            return scripts->bash ? bash : sh;
    }
    return NULL;
}

/* The builtin that calls another builtin past any function. A backslash before it gets past any alias. */
static const char *escape(const struct scripts *scripts)
{
    return scripts->bash ? "builtin" : "command";
}

/* In these lines `&& >/dev/null` does nothing, but keeps `set -e` from acting on the status before it. */
int scripts_send(const struct scripts *scripts, int input, enum line line)
{
    const char *folder = scripts->folder, *builtin = escape(scripts);
    char text[1024], *end = text;
    if (line == LINE_SETUP) {
        end += sprintf(end, "\\%s . %s/setup && >/dev/null", builtin, folder);
    } else if (line == LINE_RUN) {
        if (scripts->last_status)
            end += sprintf(end, "(\\%s exit %d) && >/dev/null; ", builtin, scripts->last_status);
        /* Before `&&`, bash's plain `.` would switch `set -e` off within the step too. */
        end += sprintf(end, "\\%s %s/step </dev/null ", scripts->bash ? "builtin ." : ".", folder);
        end += scripts->merged ? sprintf(end, ">%s/1 2>&1", folder)
                               : sprintf(end, ">%s/1 2>%s/2", folder, folder);
        end = stpcpy(end, " && >/dev/null");
    } else if (line == LINE_REPORT) {
        end += sprintf(end, "aenv_status=$?; \\unset -f %s; ", builtin);
        /* If bash's last builtin before a trapped signal was `wait`, the next one ends at once with it. */
        if (scripts->bash && scripts->signalled)
            end = stpcpy(end, "\\builtin wait $$ && >/dev/null; ");
        /* A shell that `ulimit -n` has left too few descriptors for a step must not report. */
        end += sprintf(end, "\\%s . /dev/null </dev/null >&0 2>&0 && ", builtin);
        end += sprintf(end, "\\%s echo \"$aenv_status\" >|%s/status; ", builtin, folder);
        end += sprintf(end, "\\%s unset aenv_status; \\%s export -p >|%s/exports", builtin, builtin, folder);
    }
    *end++ = '\n';
    return write_all(input, text, (size_t)(end - text));
}

static const char *path_of(const struct scripts *scripts, const char *name, char path[PATH_SIZE])
{
    snprintf(path, PATH_SIZE, "%s/%s", scripts->folder, name);
    return path;
}

static int hand_over(const struct scripts *scripts, int fd)
{
    if (fd >= 0 && scripts->owner != 0)
        fchown(fd, scripts->owner, (gid_t)-1);
    return fd;
}

/* The files are the user's, but the folder stays root's, so nobody can plant a link for the agent to follow.
 * It is made again whenever it is missing, since a step may remove it. */
static int create(const struct scripts *scripts, const char *name, int flags)
{
    char path[PATH_SIZE];
    flags |= O_WRONLY | O_CREAT | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC;
    int fd = open(path_of(scripts, name, path), flags, 0600);
    if (fd < 0 && errno == ENOENT && make_folder(scripts->folder, 0755) == 0)
        fd = open(path, flags, 0600);
    return hand_over(scripts, fd);
}

static int make_sure_of(const struct scripts *scripts, const char *name, int flags)
{
    int fd = create(scripts, name, flags);
    return fd < 0 ? errno : error_of(close(fd));
}

static void remove_file(const struct scripts *scripts, const char *name)
{
    char path[PATH_SIZE];
    unlink(path_of(scripts, name, path));
}

static bool is_new_variable(const char *variable, const char *const *known)
{
    while (known && *known && strcmp(*known, variable) != 0)
        known++;
    return known && !*known;
}

bool variables_differ(const char *const *envp, const char *const *known)
{
    while (*envp && !is_new_variable(*envp, known))
        envp++;
    return *envp;
}

static void write_export(const struct scripts *scripts, FILE *file, const char *variable)
{
    if (isdigit(*variable) || variable[strspn(variable, NAME_CHARACTERS)] != '=')
        return; /* No shell can set it. */
    fprintf(file, "\\%s export '", escape(scripts));
    for (; *variable; variable++)
        *variable == '\'' ? fputs("'\\''", file) : fputc(*variable, file);
    fputs("' && >/dev/null\n", file);
}

int scripts_write_setup(const struct scripts *scripts, bool new_shell, const char *const *envp,
                        const char *const *known)
{
    int fd = create(scripts, "setup", O_TRUNC);
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file) {
        int error = errno;
        close_if_open(&fd);
        return error;
    }
    const char *builtin = escape(scripts);
    if (new_shell) {
        fprintf(file, "trap '\\%s trap - INT; \\%s kill -INT $$' %d\n", builtin, builtin, INTERRUPT_SIGNAL);
        if (scripts->bash)
            fputs("set +H +o history; unset HISTFILE\n", file);
        else /* Ash takes a signal at its prompt, such as the end of a job, for the end of its input. */
            fputs("command set -o ignoreeof\n", file);
    }
    if (new_shell && known)
        fprintf(file, "command . %s/exports; cd \"$PWD\" || cd .\n", scripts->folder);
    for (; *envp; envp++)
        if (is_new_variable(*envp, known))
            write_export(scripts, file, *envp);
    return error_of(fclose(file));
}

int scripts_write_step(const struct scripts *scripts, const char *text)
{
    int fd = create(scripts, "step", O_TRUNC);
    int error = fd < 0 ? errno : write_all(fd, text, strlen(text));
    close_if_open(&fd);
    if (!error)
        error = make_sure_of(scripts, "status", O_TRUNC);
    return error ? error : make_sure_of(scripts, "exports", 0);
}

/* Each step gets new FIFOs, since the jobs of earlier steps still write into the old ones. */
int scripts_open_output(const struct scripts *scripts, int fd)
{
    char path[PATH_SIZE];
    unlink(path_of(scripts, fd == STDOUT_FILENO ? "1" : "2", path));
    return mkfifo(path, 0600) < 0 ? -1 : hand_over(scripts, open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
}

void scripts_remove_step(const struct scripts *scripts)
{
    remove_file(scripts, "step");
}

int scripts_read_status(const struct scripts *scripts)
{
    char path[PATH_SIZE], text[8] = "", *end;
    int fd = open(path_of(scripts, "status", path), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
    read(fd, text, sizeof text - 1);
    close_if_open(&fd);
    long status = strtol(text, &end, 10);
    return isdigit(*text) && *end == '\n' ? (int)(status & 0xFF) : -1;
}

void scripts_remove(const struct scripts *scripts)
{
    static const char *const NAMES[] = {"setup", "step", "1", "2", "status", "exports"};
    for (size_t i = 0; i < COUNT(NAMES); i++)
        remove_file(scripts, NAMES[i]);
    rmdir(scripts->folder);
}
