/* The main loop serves the shared folders, so it must not wait for one. A command's start could: its
 * program, its working directory or /etc/passwd may lie there. */
#pragma once

#include "link.h"

/* Calls the function. In a guest with shared folders another thread does, and this one serves them
 * meanwhile. All else that the host sends waits its turn. It fails only for lack of a thread. */
int call_blocking(void (*function)(void *), void *argument);
/* Like link_receive, less the folders' frames. What has waited comes first. */
enum link_event blocking_receive(struct message *frame);
/* Whether a call has taken events since the last time, so that the main loop must not sleep. */
bool blocking_took_events(void);
