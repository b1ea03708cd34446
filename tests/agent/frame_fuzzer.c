/* Checks the agent's parser: no input hurts it, and after any input it finds the next hello.
 *
 *   clang -fsanitize=fuzzer,address,undefined -Iguest guest/frame.c tests/agent/frame_fuzzer.c
 *
 * With -DREPLAY it needs no libFuzzer, and runs the files that its arguments name. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frame.h"

static struct parser parser;

static void read_fields(struct cursor *payload)
{
    free(take_strings(payload, take_u32(payload), 1));
    take_string(payload);
    take_u64(payload);
}

static enum parsed feed(const uint8_t *data, size_t size, size_t step)
{
    enum parsed last = PARSED_NOTHING;
    for (size_t at = 0; at < size; at += step) {
        size_t part = size - at < step ? size - at : step;
        uint8_t *space = parser_space(&parser);
        assert(space + PARSER_READ_SIZE <= parser.buffer + sizeof parser.buffer);
        memcpy(space, data + at, part);
        parser_filled(&parser, part);
        struct message message;
        for (enum parsed parsed; (parsed = parser_next(&parser, &message)) != PARSED_NOTHING; last = parsed)
            if (parsed == PARSED_FRAME)
                read_fields(&message.payload);
    }
    return last;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    size_t step = 1 + (size_t)data[0] * data[0] * 2;
    struct hello hello = {.session = 1};
    memcpy(hello.start, HELLO_START, MARK_SIZE);
    memcpy(hello.end, HELLO_END, MARK_SIZE);
    parser_reset(&parser);
    assert(feed((const uint8_t *)&hello, sizeof hello, step) == PARSED_HELLO);
    feed(data + 1, size - 1, step);
    assert(feed((const uint8_t *)&hello, sizeof hello, step) == PARSED_HELLO);
    assert(parser.in_step && parser.start == parser.end);
    return 0;
}

#ifdef REPLAY
int main(int argc, char **argv)
{
    static uint8_t data[4 * MAX_REQUEST];
    for (int i = 1; i < argc; i++) {
        FILE *file = fopen(argv[i], "rb");
        assert(file);
        LLVMFuzzerTestOneInput(data, fread(data, 1, sizeof data, file));
        fclose(file);
    }
    return 0;
}
#endif
