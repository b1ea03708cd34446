/* The wire format. aenv_cli/runtime/agent/wire.py is its other half, and docs/guest.md explains it. */
#pragma once

#include <stdint.h>

/* Hosts refuse any other number, so it stays. The protocol grows by new operations: see requests.c. */
#define PROTOCOL_VERSION 1
#define VSOCK_PORT 1024

#define MAX_REQUEST (2u << 20) /* The largest payload that the host sends. */
#define MAX_DATA (64u << 10)   /* The largest payload that the agent sends. */
#define WINDOW (256u << 10)    /* What one side may send on a channel before it needs credit. */
#define OUTPUT_FRAME_COST 64u  /* Charged for each frame of output, so that tiny ones are bounded too. */
#define ACK_EVERY (128u << 10)
#define MAX_BATCHED_FILE (128u << 10)
#define MAX_NAME 1024       /* What is kept of a command's ID, of its title and of its tag. */
#define NO_VALUE UINT32_MAX /* An owner or a mode that a request leaves alone. */

#define HELLO_START                                                                                          \
    "\xa5\xff"                                                                                               \
    "aenv hello\x00\xc3\xff\xa5"
#define HELLO_END                                                                                            \
    "\xa6\xff"                                                                                               \
    "aenv ready\x00\xc4\xff\xa6"
#define MARK_SIZE 16
/* Ends every frame. A frame that a snapshot cut short and a hello then filled up lacks it. */
#define TRAILER "\xf1\xe2\xd3\xb4"
#define TRAILER_SIZE 4

struct identity {
    uint64_t clock_ns;
    uint8_t entropy[32];
    char hostname[72];
};

/* An agent ignores the flags that it does not know. A session without HELLO_FOLDERS will serve no shared
 * folders, so the guest unmounts those that it has. */
enum { HELLO_RESUME = 1, HELLO_IDENTITY = 2, HELLO_OPERATIONS = 4, HELLO_FOLDERS = 8 };

/* The layouts of hello and welcome hold for every version: old agents live on in snapshots. */
struct hello {
    uint8_t start[MARK_SIZE];
    uint8_t nonce[MARK_SIZE];
    uint64_t session;
    uint16_t version;
    uint16_t flags;
    uint32_t received;
    struct identity identity;
    uint8_t end[MARK_SIZE];
};

enum { WELCOME_OK, WELCOME_NO_SESSION, WELCOME_NO_IDENTITY };

struct welcome {
    uint8_t nonce[MARK_SIZE];
    uint16_t version;
    uint8_t status;
    /* The number of the agent's last operation. It is 0 unless the hello has HELLO_OPERATIONS, because the
     * hosts of aenv 0.1 read this byte as part of the status. */
    uint8_t operations;
    uint32_t received;
};

struct header {
    uint32_t size;
    uint32_t channel;
    uint32_t received; /* Bytes of whole frames that the sender has taken in this session, modulo 2^32. */
    uint16_t type;
    uint16_t detail; /* The operation of an OPEN, the stream of a DATA. */
};

/* Both sides take an unknown type for a broken stream, so there can be no new ones. */
enum frame_type {
    FRAME_ACK = 1,
    FRAME_DATA,
    FRAME_EOF,
    FRAME_CREDIT,
    /* From the host. */
    FRAME_OPEN,
    FRAME_CLOSE,
    FRAME_SIGNAL,
    FRAME_RESIZE,
    FRAME_BYE,
    /* From the agent. */
    FRAME_STARTED,
    FRAME_INPUT_CLOSED,
    FRAME_EXIT,
    FRAME_END,
};

enum stream { STREAM_STDOUT, STREAM_STDERR, STREAM_PTY };

enum { SPAWN_STDIN = 1, SPAWN_PTY = 2, STARTED_EXITED = 4 };
enum { START_MERGED = 1, START_LOSSLESS = 2, START_UNTIL_EOF = 4 };
enum follow_from { FOLLOW_FROM_UNREAD, FOLLOW_FROM_POSITION, FOLLOW_FROM_HINT };
enum { EXIT_TIMED_OUT = 1, EXIT_OUT_OF_MEMORY = 2, EXIT_NEW_SHELL = 4, EXIT_SHELL_LOST = 8 };

/* A command's STARTED, before its names. The hosts of aenv 0.1 read only the first two fields. */
struct started {
    uint32_t pid, flags;
    uint64_t position; /* Of the first byte of output that follows. */
    uint64_t lost;     /* Bytes that were wanted before that one, and have been dropped. */
};

/* The hosts of aenv 0.1 read only the first field. */
struct exit_report {
    uint32_t wait_status, flags;
    uint64_t duration_ns;
};

/* An item of the answer to COMMANDS, before its names. */
struct listed_command {
    uint32_t pid, exited;
    uint64_t started_ns, size, position;
    struct exit_report exit;
};

/* The channel of shared folders has no credit. Each request takes a slot, which its frames and those of its
 * answer name in their detail. All frames of one but the last also have FOLDER_MORE there. */
#define FOLDERS_OPERATION 46
#define FOLDER_SLOTS 8
#define FOLDER_MORE 0x8000
#define FOLDER_MAX_WRITE (128u << 10)
#define FOLDER_MAX_READ (1u << 20)
#define FOLDER_REOPEN 1024 /* An opcode beside FUSE's. */

/* Two paths follow, and then FUSE's arguments. The answer is an errno, and FUSE's answer. */
struct folder_request {
    uint64_t serial, node;
    uint32_t opcode, folder, uid, gid;
};

_Static_assert(sizeof(struct hello) == 176 && sizeof(struct welcome) == 24 && sizeof(struct header) == 16,
               "the wire structures have no padding");
