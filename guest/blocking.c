#include "blocking.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "folders.h"

#define STACK_SIZE (1u << 20)

static struct waiting {
    struct waiting *next;
    enum link_event event;
    struct header header;
    uint8_t payload[];
} *first, **last = &first;

/* Ends of sessions that wait. Until the last is through, what the agent says is meant for an old one. */
static unsigned waiting_ends;
static bool took_events;

struct call {
    void (*function)(void *);
    void *argument;
    struct endpoint done;
};

static enum link_event receive(struct message *frame)
{
    enum link_event event;
    while ((event = link_receive(frame)) == LINK_FRAME && folders_take(frame))
        continue;
    if (event == LINK_SESSION_ENDED)
        folders_end_session();
    return event;
}

static void put_off(enum link_event event, const struct message *frame)
{
    size_t size = event == LINK_FRAME ? frame->payload.left : 0;
    if (!(*last = malloc(sizeof **last + size)))
        die("hold a request");
    **last = (struct waiting){.event = event, .header = frame->header};
    if (size > 0)
        memcpy((*last)->payload, frame->payload.at, size);
    last = &(*last)->next;
    waiting_ends += event == LINK_SESSION_ENDED;
}

enum link_event blocking_receive(struct message *frame)
{
    static struct waiting *current;
    free(current);
    current = NULL;
    if (!first) {
        enum link_event event = receive(frame);
        /* A request may lead to a blocking call, during which the link's buffer is used again. */
        if (!folders || event != LINK_FRAME || frame->header.type != FRAME_OPEN)
            return event;
        put_off(event, frame);
    }
    current = first;
    if (!(first = first->next))
        last = &first;
    frame->header = current->header;
    frame->payload = (struct cursor){.at = current->payload, .left = current->header.size};
    waiting_ends -= current->event == LINK_SESSION_ENDED;
    link_mute(waiting_ends > 0);
    return current->event;
}

bool blocking_took_events(void)
{
    bool took = took_events;
    took_events = false;
    return took;
}

static void serve_folders_until(const struct endpoint *done)
{
    link_mute(false);
    for (struct message frame = {0}; !done->readable;) {
        enum link_event event;
        while ((event = receive(&frame)) == LINK_FRAME || event == LINK_SESSION_ENDED)
            put_off(event, &frame);
        bool busy = folders_pump() || event == LINK_BUSY;
        link_flush();
        events_wait(busy ? 0 : link_timeout_ms());
    }
    link_mute(waiting_ends > 0);
    took_events = true;
}

static void *run(void *argument)
{
    struct call *call = argument;
    call->function(call->argument);
    eventfd_write(call->done.fd, 1);
    return NULL;
}

int call_blocking(void (*function)(void *), void *argument)
{
    if (!folders) {
        function(argument);
        return 0;
    }
    struct call call = {function, argument, NO_ENDPOINT};
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    int error = endpoint_open(&call.done, eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), EPOLLIN);
    if (!error && !(error = pthread_create(&thread, &attributes, run, &call))) {
        serve_folders_until(&call.done);
        pthread_join(thread, NULL);
    }
    endpoint_close(&call.done);
    return error;
}
