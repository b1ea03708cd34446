#include "link.h"

#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "system.h"
#include "transport.h"
#include "util.h"

#define RING_SIZE (2u << 20)
#define OUTPUT_SHARE (512u << 10)
#define RECEIVE_SHARE (256u << 10)
#define STARVED_RETRY_MS 20
/* After this long without its host a session ends, so that its processes do not wait on their output. */
#define GRACE_MS 60000

/* Positions count the session's bytes and wrap: acknowledged <= written <= queued. */
static struct {
    uint64_t id; /* 0 when there is no session. */
    uint32_t origin, acknowledged, written, queued;
    uint32_t received, reported;
    bool greeted, overflowed, has_folders;
    int64_t expires_ms; /* 0 while the host is there. */
} session;

static bool session_ended; /* Until link_receive has reported it. */
static bool muted;
static uint8_t operation_count;
static struct welcome welcome;
static size_t welcome_left;
static struct parser parser;
/* Holds the frames that the host has not acknowledged. It is mapped twice in a row, so nothing wraps. */
static uint8_t *ring;

void link_start(uint8_t operations)
{
    operation_count = operations;
    int memory = must(memfd_create("aenv-link", MFD_CLOEXEC), "create the send buffer");
    must(ftruncate(memory, RING_SIZE), "size the send buffer");
    int access = PROT_READ | PROT_WRITE;
    ring = mmap(NULL, 2 * RING_SIZE, access, MAP_SHARED, memory, 0);
    if (ring == MAP_FAILED ||
        mmap(ring + RING_SIZE, RING_SIZE, access, MAP_SHARED | MAP_FIXED, memory, 0) == MAP_FAILED)
        die("map the send buffer");
    close(memory);
    transport_open();
}

static int64_t now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static uint8_t *ring_at(uint32_t position)
{
    return ring + (position - session.origin) % RING_SIZE;
}

static uint32_t unacknowledged(void)
{
    return session.queued - session.acknowledged;
}

size_t link_room(void)
{
    return OUTPUT_SHARE - MIN(unacknowledged(), OUTPUT_SHARE);
}

void *link_next_payload(void)
{
    return ring_at(session.queued) + sizeof(struct header);
}

void link_mute(bool is_muted)
{
    muted = is_muted;
}

bool link_keeps_folders(void)
{
    return !session.id || session.has_folders;
}

void link_send(enum frame_type type, uint16_t detail, uint32_t channel, const void *payload, size_t size)
{
    struct header header = {(uint32_t)size, channel, session.received, type, detail};
    size_t total = sizeof header + size + TRAILER_SIZE;
    session.overflowed |= unacknowledged() + total > RING_SIZE;
    if (session.overflowed || muted)
        return;
    uint8_t *body = link_next_payload();
    memcpy(body - sizeof header, &header, sizeof header);
    if (size > 0 && payload != body)
        memcpy(body, payload, size);
    memcpy(body + size, TRAILER, TRAILER_SIZE);
    session.queued += (uint32_t)total;
    session.reported = session.received;
}

static void acknowledge(uint32_t position)
{
    /* A frame that was sent again carries an old position. */
    if (position - session.acknowledged > session.written - session.acknowledged)
        return;
    session.acknowledged = position;
    if (position == session.queued)
        session.origin = position; /* Small traffic then stays on one page. */
}

static void end_session(void)
{
    memset(&session, 0, sizeof session);
    session_ended = true;
}

static uint8_t join_session(struct hello *hello)
{
    if (hello->session != session.id) {
        if (hello->flags & HELLO_RESUME)
            return WELCOME_NO_SESSION;
        end_session();
        session.id = hello->session;
        session.has_folders = hello->flags & HELLO_FOLDERS;
    }
    if (hello->received - session.acknowledged > unacknowledged())
        return WELCOME_NO_SESSION;
    if (hello->flags & HELLO_IDENTITY && identity_apply(&hello->identity).error)
        return WELCOME_NO_IDENTITY;
    session.written = hello->received;
    acknowledge(hello->received);
    session.expires_ms = 0;
    return WELCOME_OK;
}

static void greet(struct hello *hello)
{
    uint8_t status = join_session(hello);
    session.greeted = status == WELCOME_OK;
    welcome = (struct welcome){.version = PROTOCOL_VERSION, .status = status, .received = session.received};
    memcpy(welcome.nonce, hello->nonce, sizeof welcome.nonce);
    if (hello->flags & HELLO_OPERATIONS)
        welcome.operations = operation_count;
    welcome_left = sizeof welcome;
}

/* Returns false for a frame that is the link's own. */
static bool accept_frame(const struct header *header)
{
    session.received += (uint32_t)sizeof *header + header->size + TRAILER_SIZE;
    acknowledge(header->received);
    if (header->type == FRAME_BYE)
        end_session();
    return header->type != FRAME_BYE && header->type != FRAME_ACK;
}

static void await_host(void)
{
    if (session.id && !session.expires_ms)
        session.expires_ms = now_ms() + GRACE_MS;
}

static bool host_is_gone(void)
{
    if (!session.expires_ms || now_ms() < session.expires_ms)
        return false;
    /* A serial port may report an old hang-up after a new hello. */
    session.expires_ms = 0;
    return !(session.greeted && transport_connected());
}

/* Gives the parser more bytes, and returns how many. */
static size_t read_more(void)
{
    if (transport_accept()) {
        parser_reset(&parser);
        session.greeted = false;
        welcome_left = 0;
        await_host();
    }
    ssize_t got = transport_read(parser_space(&parser), PARSER_READ_SIZE);
    if (got == TRANSPORT_HUNG_UP)
        await_host();
    if (got <= 0)
        return 0;
    parser_filled(&parser, (size_t)got);
    return (size_t)got;
}

enum link_event link_receive(struct message *frame)
{
    static size_t read_this_turn;
    if (session.overflowed)
        end_session();
    while (!session_ended) {
        enum parsed parsed = parser_next(&parser, frame);
        size_t got;
        if (parsed == PARSED_HELLO) {
            greet(&frame->hello);
        } else if (parsed == PARSED_FRAME) {
            if (session.greeted && accept_frame(&frame->header))
                return LINK_FRAME;
        } else if (read_this_turn >= RECEIVE_SHARE) {
            read_this_turn = 0;
            return LINK_BUSY;
        } else if ((got = read_more())) {
            read_this_turn += got;
        } else if (host_is_gone()) {
            end_session();
        } else {
            read_this_turn = 0;
            return LINK_IDLE;
        }
    }
    session_ended = false;
    return LINK_SESSION_ENDED;
}

void link_flush(void)
{
    for (size_t written; welcome_left > 0; welcome_left -= written)
        if (!(written = transport_write((uint8_t *)(&welcome + 1) - welcome_left, welcome_left)))
            return;
    if (!session.greeted)
        return;
    if (session.received - session.reported >= ACK_EVERY)
        link_send(FRAME_ACK, 0, 0, NULL, 0);
    for (size_t written; session.written != session.queued; session.written += (uint32_t)written)
        if (!(written = transport_write(ring_at(session.written), session.queued - session.written)))
            return;
}

int link_timeout_ms(void)
{
    if (session.overflowed)
        return 0;
    if (transport_starved())
        return STARVED_RETRY_MS;
    return session.expires_ms ? (int)(session.expires_ms - MIN(now_ms(), session.expires_ms)) : -1;
}
