#include "folder_mounts.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "blocking.h"
#include "folders.h"

/* The host reads the kernel's structures as this version of FUSE has them. */
#define FUSE_MINOR 31
#define PAGE 4096
#define READAHEAD_KB "4096"

struct mounting {
    const struct folder *folder;
    int device, error;
};

static int make_mount_point(const struct folder *folder)
{
    if (!folder->is_file)
        return make_folder(folder->target, 0755);
    if (access(folder->target, F_OK) == 0)
        return 0;
    int error = make_parents(folder->target, (uid_t)-1, (gid_t)-1);
    return error ? error : error_of(mknod(folder->target, S_IFREG | 0644, 0));
}

static int answer_init(int device)
{
    struct fuse_in_header *request = malloc(FOLDER_MAX_WRITE);
    int error = request ? error_of(read(device, request, FOLDER_MAX_WRITE)) : ENOMEM;
    struct {
        struct fuse_out_header header;
        struct fuse_init_out init;
    } answer = {
        {.len = sizeof answer, .unique = error ? 0 : request->unique},
        {
            .major = FUSE_KERNEL_VERSION,
            .minor = FUSE_MINOR,
            .max_readahead = UINT32_MAX,
            .flags = FUSE_ASYNC_READ | FUSE_ASYNC_DIO | FUSE_BIG_WRITES | FUSE_AUTO_INVAL_DATA |
                     FUSE_PARALLEL_DIROPS | FUSE_MAX_PAGES,
            .max_write = FOLDER_MAX_WRITE,
            .max_pages = FOLDER_MAX_READ / PAGE,
        },
    };
    free(request);
    return error ? error : write_all(device, &answer, sizeof answer);
}

/* The mount's device number, which is not asked of the mount: nothing serves that yet. */
static void read_further_ahead(void)
{
    char *table = read_text(kept.proc, "self/mountinfo"), path[64], number[24];
    const char *line = table ? memrchr(table, '\n', strlen(table) - 1) : NULL;
    if (line && sscanf(line, "%*d %*d %23s", number) == 1) {
        snprintf(path, sizeof path, "/sys/class/bdi/%s/read_ahead_kb", number);
        write_text(AT_FDCWD, path, READAHEAD_KB);
    }
    free(table);
}

static int mount_folder(const struct folder *folder, int *device)
{
    int error = make_mount_point(folder);
    if (error || (error = error_of(*device = open("/dev/fuse", O_RDWR | O_CLOEXEC))))
        return error;
    char options[128];
    snprintf(options, sizeof options, "fd=%d,rootmode=%o,user_id=0,group_id=0,allow_other,default_permissions",
             *device, folder->is_file ? S_IFREG : S_IFDIR);
    unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOATIME | (folder->read_only ? MS_RDONLY : 0);
    if (mount("aenv", folder->target, "fuse.aenv", flags, options) < 0)
        return errno;
    if ((error = answer_init(*device)))
        return error;
    read_further_ahead();
    return error_of(fcntl(*device, F_SETFL, O_NONBLOCK));
}

static void mount_on_thread(void *argument)
{
    struct mounting *mounting = argument;
    mounting->error = mount_folder(mounting->folder, &mounting->device);
}

static int attach(struct folder *folder)
{
    struct mounting mounting = {folder, .device = -1};
    int error = call_blocking(mount_on_thread, &mounting);
    if (!error)
        error = mounting.error;
    folder->is_mounted = !error;
    /* A new session may have dropped it meanwhile. */
    if (!error && !folder->is_dropped)
        return endpoint_open(&folder->device, mounting.device, EPOLLIN);
    close_if_open(&mounting.device);
    return error;
}

void folders_mount(uint32_t channel, struct cursor *request)
{
    (void)request;
    folders_unmount_dropped();
    struct {
        int32_t error;
        uint32_t number;
    } outcome = {0};
    for (struct folder *folder = folders; folder && !outcome.error; folder = folder->next) {
        if (!folder->is_mounted && !folder->is_dropped) {
            outcome.error = attach(folder);
            outcome.number = folder->number;
        }
    }
    link_send(FRAME_STARTED, 0, channel, &outcome, sizeof outcome);
}

/* The guest's root may have put something else there, which stays. */
static void unmount_on_thread(void *target)
{
    struct statfs status;
    if (statfs(target, &status) < 0 && errno == ENOTCONN)
        umount2(target, MNT_DETACH);
}

void folders_unmount_dropped(void)
{
    /* A parent takes its children along, and their paths then lead to what it hid. */
    for (struct folder **place = &folders, *folder; (folder = *place);) {
        if (!folder->is_dropped) {
            place = &folder->next;
            continue;
        }
        if (folder->is_mounted)
            call_blocking(unmount_on_thread, folder->target);
        *place = folder->next;
        free(folder);
    }
}
