/* Edge-triggered readiness. An event only sets flags, which stay set until a call meets EAGAIN.
 * Level triggering would spin: a virtio port reports a hang-up for as long as no host is there. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

struct endpoint {
    int fd;
    bool readable, writable;
};

#define NO_ENDPOINT ((struct endpoint){.fd = -1})

void events_start(void);
void events_wait(int timeout_ms);
/* Takes over `fd`, which must not block, and closes it on failure. */
int endpoint_open(struct endpoint *endpoint, int fd, uint32_t events);
void endpoint_close(struct endpoint *endpoint);
