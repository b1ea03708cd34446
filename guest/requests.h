/* What the host can ask for. Each function answers on the channel, at once or through a job. */
#pragma once

#include "frame.h"

void requests_handle(const struct header *header, struct cursor *payload);

void port_dial(uint32_t channel, struct cursor *request);

void processes_start(void);
void processes_reap(void);
void processes_list(uint32_t channel, struct cursor *request);
void process_spawn(uint32_t channel, struct cursor *request);
void process_attach(uint32_t channel, struct cursor *request);
void process_signal(struct cursor *request);
void process_resize(struct cursor *request);
