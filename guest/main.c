/* The guest agent: PID 1 of every sandbox, and the kernel's modprobe helper.
 * Calls go one way: main -> requests -> shells -> processes, ports and tasks -> job and folders ->
 * link -> transport. */
#include <unistd.h>

#include "blocking.h"
#include "folder_mounts.h"
#include "folders.h"
#include "job.h"
#include "process.h"
#include "requests.h"
#include "shells.h"
#include "system.h"

/* Returns true if more may be waiting. */
static bool serve_host(void)
{
    for (struct message frame;;) {
        folders_unmount_dropped();
        enum link_event event = blocking_receive(&frame);
        if (event == LINK_FRAME)
            requests_handle(&frame.header, &frame.payload);
        else if (event == LINK_SESSION_ENDED)
            jobs_close_channels();
        else
            return event == LINK_BUSY;
    }
}

int main(int argc, char **argv)
{
    /* The kernel runs its helper as `modprobe -q -- NAME`. */
    if (getpid() != 1)
        return argc == 4 && modules_load_named(argv[3]) ? 0 : 1;

    system_boot();
    events_start();
    processes_start();
    link_start(requests_last_operation());
    for (;;) {
        bool busy = serve_host();
        busy |= folders_pump();
        processes_reap(shells_notice_exit);
        shells_advance();
        busy |= jobs_pump();
        busy |= blocking_took_events();
        link_flush();
        events_wait(busy ? 0 : link_timeout_ms());
    }
}
