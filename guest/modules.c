/* Loads kernel modules from the initramfs: /modules/boot at once, /modules/index on demand. */
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "system.h"

#define INIT_COMPRESSED_FILE 4

static int load(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    const char *suffix = strrchr(path, '.');
    int flags = suffix && strcmp(suffix, ".ko") != 0 ? INIT_COMPRESSED_FILE : 0;
    int error = fd < 0 ? errno : error_of(syscall(SYS_finit_module, fd, "", flags));
    close_if_open(&fd);
    return error == EEXIST ? 0 : error;
}

void modules_load_boot(void)
{
    char *list = read_text(AT_FDCWD, "/modules/boot"), *rest = list;
    for (char *path; (path = strsep(&rest, "\n"));) {
        int error = *path ? load(path) : 0;
        if (error)
            dprintf(STDERR_FILENO, "aenv-agent: cannot load %s: %s\n", path, strerror(error));
    }
    free(list);
}

/* Module names treat - and _ alike, but a range in a pattern keeps its dash. */
static void normalise(char *name)
{
    for (bool in_range = false; *name; name++) {
        in_range = *name == '[' || (in_range && *name != ']');
        if (*name == '-' && !in_range)
            *name = '_';
    }
}

/* Loading a module twice is harmless, but costs its decompression and its signature check. */
static bool is_loaded(const char *path)
{
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    char state[256];
    snprintf(state, sizeof state, "/sys/module/%.*s/initstate", (int)strcspn(name, "."), name);
    normalise(state);
    char *text = read_text(AT_FDCWD, state);
    bool live = text && strcmp(text, "live\n") == 0;
    free(text);
    return live;
}

static bool load_with_dependencies(char *paths)
{
    /* Only the last one counts: an optional dependency may not suit this CPU. */
    bool loaded = false;
    for (char *path; (path = strsep(&paths, " "));)
        if (*path)
            loaded = is_loaded(path) || !load(path);
    return loaded;
}

bool modules_load_named(const char *name)
{
    char wanted[256], *index = read_text(AT_FDCWD, "/modules/index"), *rest = index;
    strlcpy(wanted, name, sizeof wanted);
    normalise(wanted);
    bool loaded = false;
    for (char *line; (line = strsep(&rest, "\n"));) {
        char *pattern = strsep(&line, "\t");
        normalise(pattern);
        if (line && fnmatch(pattern, wanted, 0) == 0)
            loaded |= load_with_dependencies(line);
    }
    free(index);
    return loaded;
}
