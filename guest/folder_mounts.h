/* Mounts and unmounts the shared folders. */
#pragma once

#include "frame.h"

/* Mounts what folders_take has added to the list. The channel stays open, and carries their requests. */
void folders_mount(uint32_t channel, struct cursor *request);
void folders_unmount_dropped(void);
