/* Moves the agent into the image and mounts what a container would have. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cgroup.h"
#include "system.h"

#define NEW_ROOT "/image"
#define HARDENED (MS_NOSUID | MS_NODEV | MS_NOEXEC)
/* From linux/mount.h, which clashes with sys/mount.h. */
#define TREE_CLONE 1
#define MOVE_FROM_FD 4

static int clone_tree(int folder, const char *path)
{
    return (int)syscall(SYS_open_tree, folder, path, TREE_CLONE | O_CLOEXEC);
}

/* Unlike mount(2) this covers a symlink itself, not what it points to. It closes `tree`. */
static int attach_tree(int tree, const char *path)
{
    int error = tree < 0 ? errno : error_of(syscall(SYS_move_mount, tree, "", AT_FDCWD, path, MOVE_FROM_FD));
    close_if_open(&tree);
    return error;
}

static int mount_at(const char *source, const char *path, const char *type, unsigned long flags,
                    const char *options)
{
    int error = make_folder(path, 0755);
    return error ? error : error_of(mount(source, path, type, flags, options));
}

/* ext4 puts each large file behind the last one, and so walks over the whole disk. Where the disk cannot
 * discard, its layers then keep every deleted file. Treated as small, a file takes the nearest free blocks. */
static void reuse_freed_blocks(const char *device)
{
    char path[PATH_MAX];
    const char *name = strrchr(device, '/');
    snprintf(path, sizeof path, "/sys/fs/ext4/%s/mb_stream_req", name ? name + 1 : device);
    write_text(AT_FDCWD, path, "2147483647");
}

int mount_disk(const char *device, const char *path, bool read_only)
{
    /* Access times would dirty the disk's next layer, and prefetching the memory's. */
    const char *options = read_only ? "no_prefetch_block_bitmaps" : "no_prefetch_block_bitmaps,discard";
    int error = mount_at(device, path, "ext4", MS_NOATIME | (read_only ? MS_RDONLY : 0), options);
    if (!error)
        reuse_freed_blocks(device);
    return error;
}

static struct failure enter_image(void)
{
    int error = mount_disk("/dev/vda", NEW_ROOT, false);
    if (error)
        return FAILURE(error, "mount the root disk");
    int dev = clone_tree(AT_FDCWD, "/dev");
    /* Mounted over the initramfs, the image is the namespace's real root, as user namespaces and
     * pivot_root demand. */
    if (dev < 0 || chdir(NEW_ROOT) < 0 || mount(".", "/", NULL, MS_MOVE, NULL) < 0 || chroot(".") < 0)
        return FAILURE(errno, "enter the root disk");
    if (!(error = make_folder("/dev", 0755)))
        error = attach_tree(dev, "/dev");
    return FAILURE(error, "mount /dev");
}

static struct failure mount_system(void)
{
    static const struct {
        const char *type, *path, *step;
        unsigned long flags;
        const char *options;
    } MOUNTS[] = {
        {"proc", "/proc", "mount /proc", HARDENED, NULL},
        {"sysfs", "/sys", "mount /sys", HARDENED, NULL},
        {"cgroup2", "/sys/fs/cgroup", "mount /sys/fs/cgroup", HARDENED, "nsdelegate"},
        {"devpts", "/dev/pts", "mount /dev/pts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
        {"tmpfs", "/dev/shm", "mount /dev/shm", MS_NOSUID | MS_NODEV, "mode=1777"},
        {"mqueue", "/dev/mqueue", "mount /dev/mqueue", HARDENED, NULL},
    };
    int error;
    for (size_t i = 0; i < COUNT(MOUNTS); i++)
        if ((error = mount_at(MOUNTS[i].type, MOUNTS[i].path, MOUNTS[i].type, MOUNTS[i].flags,
                              MOUNTS[i].options)))
            return FAILURE(error, MOUNTS[i].step);
    cgroups_start();
    if ((kept.pts = open("/dev/pts", O_PATH | O_CLOEXEC)) < 0)
        return FAILURE(errno, "open /dev/pts");
    /* Both stay on the disk, as in Docker: images ship folders in /run. They may also be dangling links. */
    if ((error = make_folder("/tmp", 01777)) && error != EEXIST)
        return FAILURE(error, "make /tmp");
    if ((error = make_folder("/run", 0755)) && error != EEXIST)
        return FAILURE(error, "make /run");
    return SUCCESS;
}

static struct failure cover_etc_files(void)
{
    static const char *const PATHS[] = {"/etc/hosts", "/etc/hostname", "/etc/resolv.conf"};
    int error = make_folder("/etc", 0755);
    struct stat before;
    int has_times = stat("/etc", &before) == 0;
    for (size_t i = 0; i < COUNT(PATHS) && !error; i++) {
        mknod(PATHS[i], S_IFREG | 0644, 0);
        error = attach_tree(clone_tree(kept.etc, PATHS[i] + sizeof "/etc"), PATHS[i]);
    }
    /* Making a mount point is no change to the image. */
    if (has_times)
        utimensat(AT_FDCWD, "/etc", (struct timespec[]){before.st_atim, before.st_mtim}, 0);
    return FAILURE(error, "mount /etc/hosts, /etc/hostname and /etc/resolv.conf");
}

int narrow_mount(const char *path, const char *sub_path)
{
    char inner[PATH_MAX];
    if (snprintf(inner, sizeof inner, "%s/%s", path, sub_path) >= (int)sizeof inner)
        return ENAMETOOLONG;
    int error = make_folder(inner, 0755);
    if (error)
        return error == EROFS ? ENOENT : error;
    int tree = clone_tree(AT_FDCWD, inner);
    if (tree >= 0)
        umount2(path, MNT_DETACH);
    return attach_tree(tree, path);
}

static struct failure mount_drives(struct cursor *request)
{
    static char step[128];
    for (uint32_t count = take_u32(request); count > 0; count--) {
        const char *device = take_string(request), *path = take_string(request);
        const char *sub_path = take_string(request);
        bool read_only = take_u32(request);
        int error = request->bad ? EBADMSG : mount_disk(device, path, read_only);
        if (!error && *sub_path)
            error = narrow_mount(path, sub_path);
        if (error) {
            snprintf(step, sizeof step, "mount %s at %s", device, path);
            return FAILURE(error, step);
        }
    }
    return SUCCESS;
}

static struct failure start_init(struct cursor *request)
{
    const char **argv = take_strings(request, take_u32(request), 0);
    struct failure failure = request->bad ? FAILURE(EBADMSG, "agent") : SUCCESS;
    if (!failure.error && argv[0]) {
        /* An init expects an empty /run, and would mount one under the feet of the first commands. */
        int error = mount_at("tmpfs", "/run", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755,size=20%");
        failure = error ? FAILURE(error, "mount /run") : init_start(argv);
    }
    free(argv);
    return failure;
}

struct failure system_setup(struct cursor *request)
{
    static bool tried;
    if (tried)
        return FAILURE(EALREADY, "run twice in one boot");
    tried = true;
    struct failure failure = enter_image();
    if (!failure.error)
        failure = mount_system();
    if (!failure.error)
        failure = cover_etc_files();
    if (!failure.error)
        failure = mount_drives(request);
    if (!failure.error)
        failure = network_setup(request);
    return failure.error ? failure : start_init(request);
}
