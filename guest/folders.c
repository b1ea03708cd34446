#include "folders.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "link.h"

#define REQUESTS_A_TURN 16
#define ARGUMENTS(request) ((void *)((request)->kernel + 1))

struct open_file {
    struct open_file *next;
    uint64_t node, handle;
    bool is_known; /* To this session's host, which keeps it open even if it loses its name. */
};

/* What is under way always fits into the link's ring, so nothing here waits for room. */
static struct request {
    struct folder *folder; /* NULL while the slot is free. */
    uint64_t serial;
    bool is_sent;
    struct fuse_in_header *kernel; /* With its arguments. If `unique` is 0, nothing waits for the answer. */
    uint8_t *answer;               /* The parts so far, of one that comes in several. */
    size_t answer_size;
} requests[FOLDER_SLOTS];

struct folder *folders;
static uint32_t channel; /* 0 while no host serves them. */
static uint64_t last_serial;
static bool has_unknown_files;

static void reply(struct folder *folder, uint64_t unique, int error, const void *data, size_t size)
{
    struct fuse_out_header header = {(uint32_t)(sizeof header + (error ? 0 : size)), -error, unique};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)data, size}};
    if (unique)
        writev(folder->device.fd, parts, error ? 1 : 2);
}

static void release(struct request *request)
{
    free(request->kernel);
    free(request->answer);
    *request = (struct request){0};
}

static bool is_rename(const struct request *request)
{
    return request->kernel->opcode == FUSE_RENAME || request->kernel->opcode == FUSE_RENAME2;
}

/* The name that a request looks up, makes or renames. */
static const char *name_in(const struct request *request)
{
    static const uint8_t BEFORE[] = {
        [FUSE_MKNOD] = sizeof(struct fuse_mknod_in),   [FUSE_MKDIR] = sizeof(struct fuse_mkdir_in),
        [FUSE_RENAME] = sizeof(struct fuse_rename_in), [FUSE_LINK] = sizeof(struct fuse_link_in),
        [FUSE_CREATE] = sizeof(struct fuse_create_in), [FUSE_RENAME2] = sizeof(struct fuse_rename2_in),
    };
    return (const char *)ARGUMENTS(request) + BEFORE[request->kernel->opcode];
}

/* A rename's new folder, or the file that gets a link. */
static uint64_t other_node(const struct request *request)
{
    bool has_one = is_rename(request) || request->kernel->opcode == FUSE_LINK;
    return has_one ? *(uint64_t *)ARGUMENTS(request) : FUSE_ROOT_ID;
}

static void send_request(struct request *request)
{
    const struct fuse_in_header *kernel = request->kernel;
    struct folder *folder = request->folder;
    struct folder_request head = {
        request->serial, kernel->nodeid, kernel->opcode, folder->number, kernel->uid, kernel->gid};
    char space[PATH_MAX], *start = link_next_payload(), *end = mempcpy(start, &head, sizeof head);
    end = stpcpy(end, nodes_path(&folder->nodes, kernel->nodeid, space)) + 1;
    end = stpcpy(end, nodes_path(&folder->nodes, other_node(request), space)) + 1;

    const char *rest = ARGUMENTS(request);
    size_t left = kernel->len - sizeof *kernel;
    do {
        size_t part = MIN(left, MAX_DATA - (size_t)(end - start));
        end = mempcpy(end, rest, part);
        rest += part;
        left -= part;
        uint16_t detail = (uint16_t)(request - requests) | (left ? FOLDER_MORE : 0);
        link_send(FRAME_DATA, detail, channel, start, (size_t)(end - start));
        start = end = link_next_payload();
    } while (left);
    request->is_sent = true;
}

/* Sends the oldest first, and returns whether all have gone. A rename changes paths, so it goes alone. */
static bool send_waiting(void)
{
    for (;;) {
        struct request *oldest = NULL;
        bool any_sent = false, rename_sent = false;
        for (struct request *one = requests; one < requests + FOLDER_SLOTS; one++) {
            any_sent |= one->is_sent;
            rename_sent |= one->is_sent && is_rename(one);
            if (one->folder && !one->is_sent && (!oldest || one->serial < oldest->serial))
                oldest = one;
        }
        if (!oldest || rename_sent || (any_sent && is_rename(oldest)))
            return !oldest;
        send_request(oldest);
    }
}

static struct request *free_slot(void)
{
    for (struct request *one = requests; one < requests + FOLDER_SLOTS; one++)
        if (!one->folder)
            return one;
    return NULL;
}

static void enqueue(struct request *slot, struct folder *folder, const struct fuse_in_header *kernel)
{
    struct fuse_in_header *copy = malloc(kernel->len);
    if (copy)
        *slot = (struct request){folder, ++last_serial, .kernel = memcpy(copy, kernel, kernel->len)};
    else
        reply(folder, kernel->unique, ENOMEM, NULL, 0);
}

static void note_open(struct folder *folder, uint64_t node, const struct fuse_open_out *opened)
{
    struct open_file *file = malloc(sizeof *file);
    if (file) {
        *file = (struct open_file){folder->open_files, node, opened->fh, .is_known = true};
        folder->open_files = file;
    }
}

static void note_close(struct folder *folder, uint64_t handle)
{
    for (struct open_file **place = &folder->open_files, *file; (file = *place); place = &file->next) {
        if (file->handle == handle) {
            *place = file->next;
            free(file);
            return;
        }
    }
}

/* Has the host open one of the files that were opened in an earlier session. False if there is none. */
static bool enqueue_unknown_file(struct request *slot)
{
    for (struct folder *folder = folders; folder; folder = folder->next) {
        for (struct open_file *file = folder->open_files; file; file = file->next) {
            if (file->is_known)
                continue;
            struct {
                struct fuse_in_header header;
                uint64_t handle;
            } reopen = {{.len = sizeof reopen, .opcode = FOLDER_REOPEN, .nodeid = file->node}, file->handle};
            enqueue(slot, folder, &reopen.header);
            return file->is_known = true;
        }
    }
    return false;
}

/* Returns false for a request that the host must answer. */
static bool answer_here(struct folder *folder, const struct fuse_in_header *kernel)
{
    const void *arguments = kernel + 1;
    switch (kernel->opcode) {
    case FUSE_FORGET:
        nodes_forget(&folder->nodes, kernel->nodeid, ((const struct fuse_forget_in *)arguments)->nlookup);
        return true;
    case FUSE_BATCH_FORGET: {
        const struct fuse_batch_forget_in *batch = arguments;
        const struct fuse_forget_one *items = (const void *)(batch + 1);
        for (uint32_t i = 0; i < batch->count; i++)
            nodes_forget(&folder->nodes, items[i].nodeid, items[i].nlookup);
        return true;
    }
    case FUSE_OPENDIR:
        reply(folder, kernel->unique, 0, &(struct fuse_open_out){0}, sizeof(struct fuse_open_out));
        return true;
    case FUSE_RELEASEDIR:
        reply(folder, kernel->unique, 0, NULL, 0);
        return true;
    case FUSE_INTERRUPT:
    case FUSE_FLUSH:
        reply(folder, kernel->unique, ENOSYS, NULL, 0); /* The kernel then sends no more of them. */
        return true;
    case FUSE_RELEASE:
        note_close(folder, ((const struct fuse_release_in *)arguments)->fh);
        return false;
    default:
        return false;
    }
}

/* Returns false if the kernel has no request for the folder. */
static bool take_request(struct request *slot, struct folder *folder)
{
    static uint64_t buffer[(FOLDER_MAX_WRITE + FUSE_MIN_READ_BUFFER) / sizeof(uint64_t)];
    if (!folder->device.readable || read(folder->device.fd, buffer, sizeof buffer) < 0)
        return folder->device.readable = false;
    if (!answer_here(folder, (struct fuse_in_header *)buffer))
        enqueue(slot, folder, (struct fuse_in_header *)buffer);
    return true;
}

/* The folders take turns, so that a busy one cannot keep all slots. */
static bool take_any_request(struct request *slot)
{
    static unsigned last_served;
    for (int pass = 0; pass < 2; pass++, last_served = 0) {
        unsigned place = 0;
        for (struct folder *folder = folders; folder; folder = folder->next) {
            if (++place > last_served && take_request(slot, folder)) {
                last_served = place;
                return true;
            }
        }
    }
    return false;
}

bool folders_pump(void)
{
    for (int turn = 0; turn < REQUESTS_A_TURN; turn++) {
        struct request *slot = channel && send_waiting() ? free_slot() : NULL;
        if (!slot)
            return false;
        has_unknown_files = has_unknown_files && enqueue_unknown_file(slot);
        if (!has_unknown_files && !take_any_request(slot))
            return false;
    }
    return true;
}

/* Learns what a successful answer says about names and open files, and takes off what the kernel must not
 * get. The payloads are not aligned. */
static int learn(const struct request *request, struct cursor *answer)
{
    struct folder *folder = request->folder;
    uint64_t node = request->kernel->nodeid;
    struct cursor fields = *answer;
    struct fuse_entry_out entry;
    struct fuse_open_out opened;
    switch (request->kernel->opcode) {
    case FUSE_RENAME:
    case FUSE_RENAME2: {
        const char *name = name_in(request);
        nodes_move(&folder->nodes, take_u64(answer), other_node(request), name + strlen(name) + 1);
        nodes_move(&folder->nodes, take_u64(answer), node, name); /* What it was exchanged for. */
        return 0;
    }
    case FUSE_OPEN:
        take_bytes(&fields, &opened, sizeof opened);
        note_open(folder, node, &opened);
        return 0;
    case FUSE_LOOKUP:
    case FUSE_MKNOD:
    case FUSE_MKDIR:
    case FUSE_SYMLINK:
    case FUSE_LINK:
    case FUSE_CREATE: {
        take_bytes(&fields, &entry, sizeof entry);
        take_bytes(&fields, &opened, sizeof opened);
        int error = nodes_add(&folder->nodes, entry.nodeid, node, name_in(request));
        if (!error && request->kernel->opcode == FUSE_CREATE)
            note_open(folder, entry.nodeid, &opened);
        return error;
    }
    default:
        return 0;
    }
}

static void finish(struct request *request, struct cursor answer)
{
    int error = (int)take_u32(&answer);
    if (!error)
        error = learn(request, &answer);
    reply(request->folder, request->kernel->unique, error, answer.at, answer.left);
    release(request);
}

static void take_answer(uint16_t detail, struct cursor part)
{
    struct request *request = &requests[detail % FOLDER_SLOTS];
    if (!request->is_sent)
        return;
    if (detail & FOLDER_MORE || request->answer) {
        if (!(request->answer = realloc(request->answer, request->answer_size + part.left)))
            die("hold an answer for a shared folder");
        memcpy(request->answer + request->answer_size, part.at, part.left);
        part = (struct cursor){.at = request->answer, .left = request->answer_size += part.left};
    }
    if (!(detail & FOLDER_MORE))
        finish(request, part);
}

/* Closing its device fails every call on the mount, also those that wait. */
static void drop(struct folder *folder)
{
    for (struct request *one = requests; one < requests + FOLDER_SLOTS; one++)
        if (one->folder == folder)
            release(one);
    while (folder->open_files)
        note_close(folder, folder->open_files->handle);
    nodes_clear(&folder->nodes);
    endpoint_close(&folder->device);
    folder->is_dropped = true;
}

static struct folder *find_or_add(uint64_t key, const char *target)
{
    struct folder **place = &folders;
    for (; *place; place = &(*place)->next)
        if ((*place)->key == key && !(*place)->is_dropped)
            return *place;
    if (!(*place = malloc(sizeof **place + strlen(target) + 1)))
        die("note a shared folder");
    **place = (struct folder){.key = key, .device = NO_ENDPOINT};
    strcpy((*place)->target, target);
    return *place;
}

/* Drops the folders that are not on the list, and adds those that are new. */
static void take_list(struct cursor list)
{
    for (struct folder *folder = folders; folder; folder = folder->next)
        folder->number = NO_VALUE;
    for (uint32_t number = 0; list.left > 0 && !list.bad; number++) {
        uint64_t key = take_u64(&list);
        struct folder *folder = find_or_add(key, take_string(&list));
        folder->number = number;
        folder->is_file = take_u32(&list);
        folder->read_only = take_u32(&list);
    }
    for (struct folder *folder = folders; folder; folder = folder->next)
        if (folder->number == NO_VALUE)
            drop(folder);
}

static void change_host(uint32_t new_channel)
{
    channel = new_channel;
    for (struct request *one = requests; one < requests + FOLDER_SLOTS; one++) {
        free(one->answer);
        *one = (struct request){one->folder, one->serial, .kernel = one->kernel};
    }
    for (struct folder *folder = folders; folder; folder = folder->next)
        for (struct open_file *file = folder->open_files; file; file = file->next)
            file->is_known = false;
    has_unknown_files = true;
}

void folders_end_session(void)
{
    change_host(0);
    if (!link_keeps_folders())
        take_list((struct cursor){0});
}

bool folders_take(const struct message *frame)
{
    const struct header *header = &frame->header;
    if (header->type == FRAME_OPEN && header->detail == FOLDERS_OPERATION) {
        take_list(frame->payload);
        change_host(header->channel);
        send_waiting();
        return false;
    }
    if (!channel || header->channel != channel)
        return false;
    if (header->type == FRAME_DATA)
        take_answer(header->detail, frame->payload);
    else if (header->type == FRAME_EOF) /* The host asks whether all that it has sent is here. */
        link_send(FRAME_EOF, 0, channel, frame->payload.at, frame->payload.left);
    else if (header->type == FRAME_CLOSE)
        change_host(0);
    return true;
}
