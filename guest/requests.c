#include "requests.h"

#include "job.h"
#include "system.h"
#include "task.h"

static void ping(uint32_t channel, struct cursor *request)
{
    (void)request;
    channel_send_end(channel, SUCCESS);
}

static void setup(uint32_t channel, struct cursor *request)
{
    channel_send_end(channel, system_setup(request));
}

static void refresh(uint32_t channel, struct cursor *request)
{
    struct identity identity;
    take_bytes(request, &identity, sizeof identity);
    channel_send_end(channel, request->bad ? FAILURE(EBADMSG, "agent") : identity_apply(&identity));
}

/* An operation either runs in the main loop or, if it may block, as a task on a thread of its own. */
static const struct {
    void (*direct)(uint32_t channel, struct cursor *request);
    task_function *task;
    bool takes_input;
} OPERATIONS[OP_COUNT] = {
    [OP_PING] = {.direct = ping},
    [OP_SETUP] = {.direct = setup},
    [OP_REFRESH] = {.direct = refresh},
    [OP_SPAWN] = {.direct = process_spawn},
    [OP_ATTACH] = {.direct = process_attach},
    [OP_PROCESSES] = {.direct = processes_list},
    [OP_DIAL] = {.direct = port_dial},
    [OP_SYNC] = {.task = machine_sync},
    [OP_DROP_CACHES] = {.task = machine_drop_caches},
    [OP_METRICS] = {.task = machine_metrics},
    [OP_USER] = {.task = machine_user},
    [OP_STAT] = {.task = entry_stat},
    [OP_LIST] = {.task = entry_list},
    [OP_MKDIR] = {.task = file_mkdir},
    [OP_RENAME] = {.task = file_rename},
    [OP_REMOVE] = {.task = file_remove},
    [OP_SYMLINK] = {.task = file_symlink},
    [OP_CHANGE] = {.task = file_change},
    [OP_SET_XATTR] = {.task = file_set_xattr},
    [OP_REMOVE_XATTR] = {.task = file_remove_xattr},
    [OP_READ] = {.task = file_read},
    [OP_WRITE] = {.task = file_write, .takes_input = true},
    [OP_WATCH] = {.task = watch_folder, .takes_input = true},
};

static void open_channel(uint32_t channel, uint16_t operation, struct cursor *request)
{
    if (operation < OP_PING || operation >= OP_COUNT)
        channel_send_end(channel, FAILURE(ENOSYS, "agent"));
    else if (OPERATIONS[operation].direct)
        OPERATIONS[operation].direct(channel, request);
    else
        task_start(channel, OPERATIONS[operation].task, request, OPERATIONS[operation].takes_input);
}

void requests_handle(const struct header *header, struct cursor *payload)
{
    if (header->type == FRAME_OPEN)
        open_channel(header->channel, header->detail, payload);
    else if (header->type == FRAME_SIGNAL)
        process_signal(payload);
    else if (header->type == FRAME_RESIZE)
        process_resize(payload);
    else if (header->type != FRAME_ACK)
        channel_handle(header, payload);
}
