/* What the agent says to a named shell, and the files through which the two exchange everything else.
 * It is written for bash, dash and BusyBox's ash, and calls nothing that a step could have redefined. */
#pragma once

#include "util.h"

#define SHELL_NAME_SIZE 64
#define SCRIPTS_FOLDER "/dev/.aenv"
/* The shell's trap on it stops a step even if that step ignores or handles SIGINT. */
#define INTERRUPT_SIGNAL 64

struct scripts {
    char folder[sizeof SCRIPTS_FOLDER + SHELL_NAME_SIZE];
    bool bash;
    uid_t owner;
    int last_status; /* What the next step finds in `$?`. */
    bool merged;     /* Whether its standard error goes into its standard output. */
    bool signalled;  /* Whether the shell has got INTERRUPT_SIGNAL during the step. */
};

/* Each of them fits in a pipe of one page. */
enum line {
    LINE_SETUP,  /* Runs what scripts_write_setup has written. */
    LINE_RUN,    /* Runs the step. */
    LINE_REPORT, /* Saves the step's status and the exported variables. */
    LINE_EMPTY,  /* Once the shell has read it, the report is written. */
};

/* Returns the arguments that start the image's bash or else its sh, or NULL if it has neither. */
const char **scripts_choose_shell(struct scripts *scripts);
int scripts_send(const struct scripts *scripts, int input, enum line line);

/* `known` are the sandbox's variables as of the last report, or NULL before the first. The shell gets
 * those of `envp` that differ. A new shell first gets its trap, and what the last report has saved. */
int scripts_write_setup(const struct scripts *scripts, bool new_shell, const char *const *envp,
                        const char *const *known);
bool variables_differ(const char *const *envp, const char *const *known);

int scripts_write_step(const struct scripts *scripts, const char *text);
/* Makes the FIFO for the step's descriptor 1 or 2. Returns its reading end, or -1 with errno set. */
int scripts_open_output(const struct scripts *scripts, int fd);
/* A step that the shell has not begun then never runs. */
void scripts_remove_step(const struct scripts *scripts);
/* Returns the status that the shell has reported for this step, or -1. */
int scripts_read_status(const struct scripts *scripts);
void scripts_remove(const struct scripts *scripts);
