/* The byte pipe to the host: a virtio-serial port, or the newest vsock connection. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#define TRANSPORT_HUNG_UP (-1)

void transport_open(void);
/* True if a new connection has replaced the old one. */
bool transport_accept(void);
bool transport_connected(void);
/* Both return a count, which is 0 when they would block. Reading may return TRANSPORT_HUNG_UP. */
ssize_t transport_read(void *buffer, size_t size);
size_t transport_write(const void *data, size_t size);
/* True if the last write failed for lack of memory: no event will say when to try again. */
bool transport_starved(void);
