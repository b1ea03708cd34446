/* The guest agent: PID 1 of every sandbox, and the kernel's modprobe helper. */
#include <unistd.h>

#include "job.h"
#include "link.h"
#include "requests.h"
#include "system.h"

int main(int argc, char **argv)
{
    /* The kernel runs its helper as `modprobe -q -- NAME`. */
    if (getpid() != 1)
        return argc == 4 && modules_load_named(argv[3]) ? 0 : 1;

    system_boot();
    events_start();
    processes_start();
    link_start();
    for (;;) {
        bool busy = link_receive();
        processes_reap();
        busy |= jobs_pump();
        link_flush();
        int patience_ms = link_check_deadline();
        events_wait(busy ? 0 : patience_ms);
    }
}
