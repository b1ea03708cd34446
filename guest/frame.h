/* Parses what the host sends. It makes no system call, so a fuzzer can link frame.c alone. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "protocol.h"

#define PARSER_READ_SIZE (128u << 10)

/* Reads the fields of a payload. Past the end it gives zeros and empty strings, and sets `bad`. */
struct cursor {
    const uint8_t *at;
    size_t left;
    bool bad;
};

uint32_t take_u32(struct cursor *cursor);
uint64_t take_u64(struct cursor *cursor);
const char *take_string(struct cursor *cursor);
void take_bytes(struct cursor *cursor, void *to, size_t size);
/* Returns `count` strings in a NULL-ended array with room for `spare` more, which the caller frees. */
const char **take_strings(struct cursor *cursor, uint32_t count, size_t spare);

struct parser {
    size_t start, end;
    bool in_step; /* False until a hello, and again after anything that is not a frame. */
    uint8_t buffer[2 * PARSER_READ_SIZE + sizeof(struct header) + MAX_REQUEST + TRAILER_SIZE];
};

struct message {
    struct header header;
    struct cursor payload; /* Valid until the next parser_space. */
    struct hello hello;
};

enum parsed { PARSED_NOTHING, PARSED_FRAME, PARSED_HELLO };

void parser_reset(struct parser *parser);
/* Where the next PARSER_READ_SIZE bytes may go, once parser_next has given PARSED_NOTHING. */
uint8_t *parser_space(struct parser *parser);
void parser_filled(struct parser *parser, size_t size);
enum parsed parser_next(struct parser *parser, struct message *message);
