/* The session with the host: frames in order, each exactly once, over any number of connections. */
#pragma once

#include "frame.h"

enum link_event {
    LINK_IDLE,
    LINK_BUSY, /* It has had its share of this turn, and more may be waiting. */
    LINK_FRAME,
    LINK_SESSION_ENDED, /* The session's channels must be closed before anything else is sent. */
};

/* `operations` is the number of the last operation that this agent has, for the welcome. */
void link_start(uint8_t operations);
/* Call it until it gives LINK_IDLE or LINK_BUSY. A frame is valid until the next call. */
enum link_event link_receive(struct message *frame);
void link_flush(void);
/* How long the main loop may sleep: for ever (-1) while all is well. */
int link_timeout_ms(void);

void link_send(enum frame_type type, uint16_t detail, uint32_t channel, const void *payload, size_t size);
/* Drops what is sent meanwhile, because it answers a session that has ended. */
void link_mute(bool is_muted);
/* False once a host has come that serves no shared folders. */
bool link_keeps_folders(void);
/* How much output may be sent now. Other frames have a reserve of their own. */
size_t link_room(void);
/* Where the next frame's payload goes. Output read straight into it is sent without a copy. */
void *link_next_payload(void);
