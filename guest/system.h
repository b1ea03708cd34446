/* The guest as a whole: boot, mounts, network, identity, kernel modules and the image's own init. */
#pragma once

#include <netinet/in.h>

#include "frame.h"
#include "util.h"

void system_boot(void);
struct failure system_setup(struct cursor *request);
int mount_disk(const char *device, const char *path, bool read_only);
/* Has the mount at `path` show only one of its folders. */
int narrow_mount(const char *path, const char *sub_path);

void identity_start(void);
struct failure identity_apply(struct identity *identity);
/* Makes the hostname resolve to an address, or to the loopback for INADDR_ANY. */
void identity_set_address(uint32_t address);

struct failure network_setup(struct cursor *request);
/* Leaves eth0 with exactly these addresses beside its first. */
struct failure network_set_private(struct cursor *request);
/* eth0's address as it is now, or INADDR_ANY. */
struct in_addr network_address(void);

void modules_load_boot(void);
bool modules_load_named(const char *name);

struct failure init_start(const char **argv);
/* Between these two calls new processes are born in init's PID namespace, if there is one. */
void init_enter(void);
void init_leave(void);
void init_notice_exit(pid_t pid);
