#include "events.h"

#include <unistd.h>

#include "util.h"

static int poller;

void events_start(void)
{
    poller = must(epoll_create1(EPOLL_CLOEXEC), "create the event queue");
}

void events_wait(int timeout_ms)
{
    struct epoll_event events[32];
    int count = epoll_wait(poller, events, COUNT(events), timeout_ms);
    for (int i = 0; i < count; i++) {
        struct endpoint *endpoint = events[i].data.ptr;
        endpoint->readable |= !!(events[i].events & (EPOLLIN | EPOLLHUP | EPOLLERR));
        endpoint->writable |= !!(events[i].events & (EPOLLOUT | EPOLLHUP | EPOLLERR));
    }
}

int endpoint_open(struct endpoint *endpoint, int fd, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLET, .data.ptr = endpoint};
    int error = fd < 0 ? errno : error_of(epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event));
    if (error)
        close_if_open(&fd);
    *endpoint = (struct endpoint){.fd = fd};
    return error;
}

void endpoint_close(struct endpoint *endpoint)
{
    if (endpoint->fd < 0)
        return;
    /* Closing alone would leave the watch in place while a duplicate or a new child holds the file. */
    epoll_ctl(poller, EPOLL_CTL_DEL, endpoint->fd, NULL);
    close(endpoint->fd);
    *endpoint = NO_ENDPOINT;
}
