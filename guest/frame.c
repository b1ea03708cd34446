#include "frame.h"

#include <stdlib.h>
#include <string.h>

void take_bytes(struct cursor *cursor, void *to, size_t size)
{
    if (cursor->left < size) {
        cursor->bad = true;
        memset(to, 0, size);
        return;
    }
    memcpy(to, cursor->at, size);
    cursor->at += size;
    cursor->left -= size;
}

uint32_t take_u32(struct cursor *cursor)
{
    uint32_t value;
    take_bytes(cursor, &value, sizeof value);
    return value;
}

uint64_t take_u64(struct cursor *cursor)
{
    uint64_t value;
    take_bytes(cursor, &value, sizeof value);
    return value;
}

const char *take_string(struct cursor *cursor)
{
    const uint8_t *start = cursor->at, *end = memchr(start, 0, cursor->left);
    if (!end) {
        cursor->bad = true;
        return "";
    }
    cursor->at = end + 1;
    cursor->left -= (size_t)(cursor->at - start);
    return (const char *)start;
}

const char **take_strings(struct cursor *cursor, uint32_t count, size_t spare)
{
    const char **strings = count <= cursor->left ? calloc(count + spare + 1, sizeof *strings) : NULL;
    if (!strings) {
        cursor->bad = true;
        return NULL;
    }
    for (uint32_t i = 0; i < count; i++)
        strings[i] = take_string(cursor);
    return strings;
}

void parser_reset(struct parser *parser)
{
    parser->start = parser->end = 0;
    parser->in_step = false;
}

uint8_t *parser_space(struct parser *parser)
{
    /* Going back to the front whenever that is free keeps small traffic on one page. */
    if (parser->start == parser->end || parser->start >= PARSER_READ_SIZE) {
        parser->end -= parser->start;
        memmove(parser->buffer, parser->buffer + parser->start, parser->end);
        parser->start = 0;
    }
    return parser->buffer + parser->end;
}

void parser_filled(struct parser *parser, size_t size)
{
    parser->end += size;
}

static bool take_frame(struct parser *parser, struct message *message)
{
    const uint8_t *at = parser->buffer + parser->start;
    size_t available = parser->end - parser->start;
    struct header *header = &message->header;
    if (available < sizeof *header)
        return false;
    memcpy(header, at, sizeof *header);
    if (header->size > MAX_REQUEST || header->type < FRAME_ACK || header->type > FRAME_BYE)
        return parser->in_step = false;
    size_t total = sizeof *header + header->size + TRAILER_SIZE;
    if (available < total)
        return false;
    if (memcmp(at + total - TRAILER_SIZE, TRAILER, TRAILER_SIZE) != 0)
        return parser->in_step = false;
    message->payload = (struct cursor){.at = at + sizeof *header, .left = header->size};
    parser->start += total;
    return true;
}

/* The host is silent after a hello until it is answered, and keeps the hello's end mark out of its
 * frames. So a hello is always the last thing received, and bulk data needs no scanning. */
static bool take_hello(struct parser *parser, struct hello *hello)
{
    if (parser->end - parser->start < sizeof *hello)
        return false;
    const uint8_t *end = parser->buffer + parser->end, *start = end - sizeof *hello;
    if (memcmp(end - MARK_SIZE, HELLO_END, MARK_SIZE) != 0 || memcmp(start, HELLO_START, MARK_SIZE) != 0)
        return false;
    memcpy(hello, start, sizeof *hello);
    parser->start = parser->end;
    return parser->in_step = true;
}

enum parsed parser_next(struct parser *parser, struct message *message)
{
    if (parser->in_step && take_frame(parser, message))
        return PARSED_FRAME;
    if (take_hello(parser, &message->hello))
        return PARSED_HELLO;
    if (!parser->in_step && parser->end - parser->start > sizeof(struct hello))
        parser->start = parser->end - sizeof(struct hello);
    return PARSED_NOTHING;
}
