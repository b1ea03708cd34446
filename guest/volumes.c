/* Tasks that mount and flush volumes. A volume's drive was empty at the boot, and the host has filled it. */
#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "system.h"
#include "task.h"

#define FOLDER_FLAGS (O_RDONLY | O_DIRECTORY | O_CLOEXEC)
/* From linux/fs.h, which clashes with sys/mount.h. */
#define FREEZE _IOWR('X', 119, int)
#define THAW _IOWR('X', 120, int)
/* ext4 keeps a file's attributes in one block. */
#define XATTR_LIMIT 4096

enum { VOLUME_READ_ONLY = 1, VOLUME_SEED = 2 };

static bool is_dots(const char *name)
{
    return strcmp(name, ".") == 0 || strcmp(name, "..") == 0;
}

static int copy_xattrs(int from, int to)
{
    static _Thread_local char names[XATTR_LIMIT], value[XATTR_LIMIT];
    ssize_t size = flistxattr(from, names, sizeof names);
    for (ssize_t at = 0; at < size; at += (ssize_t)strlen(names + at) + 1) {
        ssize_t length = fgetxattr(from, names + at, value, sizeof value);
        if (length < 0 || fsetxattr(to, names + at, value, (size_t)length, 0) < 0)
            return errno;
    }
    return 0;
}

/* The owner comes first, because a change of it clears the setuid bit and the capabilities. */
static int copy_metadata(int folder, const char *name, const struct stat *status)
{
    if (fchownat(folder, name, status->st_uid, status->st_gid, AT_SYMLINK_NOFOLLOW) < 0 ||
        (!S_ISLNK(status->st_mode) && fchmodat(folder, name, status->st_mode & 07777, 0) < 0))
        return errno;
    struct timespec times[] = {status->st_atim, status->st_mtim};
    return error_of(utimensat(folder, name, times, AT_SYMLINK_NOFOLLOW));
}

static int copy_data(int from, int to)
{
    ssize_t sent;
    while ((sent = sendfile(to, from, NULL, 1 << 30)) > 0)
        continue;
    return error_of(sent);
}

static int copy_link(int from, int to, const char *name)
{
    static _Thread_local char target[PATH_MAX];
    ssize_t size = readlinkat(from, name, target, sizeof target - 1);
    if (size < 0)
        return errno;
    target[size] = 0;
    return error_of(symlinkat(target, to, name));
}

static int copy_entry(int from, int to, const char *name);

static int copy_entries(int from, int to)
{
    DIR *folder = fdopendir(openat(from, ".", FOLDER_FLAGS));
    if (!folder)
        return errno;
    int error = 0;
    for (struct dirent *entry; !error && (entry = readdir(folder));)
        if (!is_dots(entry->d_name))
            error = copy_entry(from, to, entry->d_name);
    closedir(folder);
    return error;
}

/* Copies `name` from one folder into another. With "." it copies the folder itself. */
static int copy_entry(int from, int to, const char *name)
{
    struct stat status;
    if (fstatat(from, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno;
    bool is_folder = S_ISDIR(status.st_mode);
    int error = is_folder                 ? error_of(mkdirat(to, name, 0700))
                : S_ISLNK(status.st_mode) ? copy_link(from, to, name)
                                          : error_of(mknodat(to, name, status.st_mode, status.st_rdev));
    if (error && !(is_folder && error == EEXIST))
        return error;
    if (!is_folder && !S_ISREG(status.st_mode))
        return copy_metadata(to, name, &status);
    int source = openat(from, name, O_RDONLY | O_CLOEXEC);
    int copy = source < 0 ? -1 : openat(to, name, is_folder ? FOLDER_FLAGS : O_WRONLY | O_CLOEXEC);
    error = copy < 0 ? errno : is_folder ? copy_entries(source, copy) : copy_data(source, copy);
    if (!error && !(error = copy_metadata(to, name, &status)))
        error = copy_xattrs(source, copy);
    close_if_open(&source);
    close_if_open(&copy);
    return error;
}

static int seed_if_empty(int image, const char *path)
{
    DIR *folder = opendir(path);
    if (!folder)
        return errno;
    bool is_empty = true;
    for (struct dirent *entry; is_empty && (entry = readdir(folder));)
        is_empty = is_dots(entry->d_name) || strcmp(entry->d_name, "lost+found") == 0;
    int error = is_empty ? copy_entry(image, dirfd(folder), ".") : 0;
    closedir(folder);
    return error;
}

static int mount_filled(const char *device, const char *path, const char *sub_path, uint32_t flags)
{
    bool read_only = flags & VOLUME_READ_ONLY;
    /* Through this descriptor the image's folder stays in reach under the mount. */
    int image = flags & VOLUME_SEED ? open(path, FOLDER_FLAGS) : -1;
    int error = mount_disk(device, path, read_only && image < 0);
    if (!error && *sub_path)
        error = narrow_mount(path, sub_path);
    if (!error && image >= 0 && !(error = seed_if_empty(image, path)) && read_only)
        error = error_of(mount(NULL, path, NULL, MS_REMOUNT | MS_RDONLY | MS_NOATIME, NULL));
    close_if_open(&image);
    return error;
}

int volume_mount(struct task *task, struct cursor *request)
{
    (void)task;
    const char *device = take_string(request), *path = take_string(request);
    const char *sub_path = take_string(request);
    uint32_t flags = take_u32(request);
    if (request->bad)
        return EBADMSG;
    int drive = open(device, O_RDONLY | O_CLOEXEC);
    /* The kernel may remember the zeros that it read from the empty drive. */
    int error = drive < 0 ? errno : error_of(ioctl(drive, BLKFLSBUF, 0));
    if (!error)
        error = mount_filled(device, path, sub_path, flags);
    /* Only now, because the mount may have had to replay the journal. */
    if (!error && (flags & VOLUME_READ_ONLY))
        error = error_of(ioctl(drive, BLKROSET, &(int){1}));
    close_if_open(&drive);
    return error;
}

int volume_flush(struct task *task, struct cursor *request)
{
    (void)task;
    const char *device = take_string(request), *path = take_string(request);
    bool empties_journal = take_u32(request);
    struct stat drive, mounted;
    int error = 0, folder = open(path, FOLDER_FLAGS);
    if (folder < 0 || stat(device, &drive) < 0 || fstat(folder, &mounted) < 0 ||
        mounted.st_dev != drive.st_rdev)
        sync(); /* A command has moved or covered it. */
    else if (empties_journal && ioctl(folder, FREEZE, 0) == 0)
        error = error_of(ioctl(folder, THAW, 0));
    else
        error = error_of(syncfs(folder));
    close_if_open(&folder);
    return error;
}
