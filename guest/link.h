/* The session with the host: frames in order, each exactly once, over any number of connections. */
#pragma once

#include "frame.h"

void link_start(void);
/* Handles what has arrived, up to a fair share. True if more may be waiting. */
bool link_receive(void);
void link_flush(void);
/* Ends a session whose host has stayed away, and returns how long the main loop may sleep: for ever
 * (-1) while all is well. */
int link_check_deadline(void);

void link_send(enum frame_type type, uint16_t detail, uint32_t channel, const void *payload, size_t size);
/* How much output may be sent now. Other frames have a reserve of their own. */
size_t link_room(void);
/* Where the next frame's payload goes. Output read straight into it is sent without a copy. */
void *link_next_payload(void);
