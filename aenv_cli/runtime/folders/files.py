"""The files below one folder of the host, and none beyond it, whatever their names and links say.

The kernel resolves each path below the folder's descriptor in one step, so no rename can lead it astray.
All else is done to a descriptor, or to one name in a directory without following it.
"""

import errno
import hashlib
import os
import re
import stat
import struct
from contextlib import suppress
from typing import Self

from aenv_cli.runtime.folders import syscalls
from aenv_cli.runtime.folders.syscalls import Status

# What a node that cannot give files away keeps in its place: "uid:gid:bits". The bits are those of the
# owner that the guest has cleared. They stay set on the host, or the node would lock itself out.
OWNER_ATTRIBUTE = "user.aenv.owner"
_OWNER = re.compile(rb"(\d{1,10}):(\d{1,10}):([0-7]{1,3})")
_SET_ID = stat.S_ISUID | stat.S_ISGID
_NO_ID = 0xFFFF_FFFF
_BENEATH = syscalls.RESOLVE_BENEATH | syscalls.RESOLVE_NO_SYMLINKS
_AS_ROOT = syscalls.RESOLVE_IN_ROOT | syscalls.RESOLVE_NO_MAGICLINKS


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def checked_name(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name:
        raise failure(errno.EINVAL)
    return name


def check_reserve(fd: int, reserve: int) -> None:
    """Keep a folder volume from taking the last bytes of the disk, which the node needs to save sandboxes."""
    if reserve and (disk := os.statvfs(fd)).f_blocks and disk.f_bavail * disk.f_frsize < reserve:
        raise failure(errno.ENOSPC)


def _is_device(mode: int) -> bool:
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode)


class File:
    """Any kind of file, by a descriptor that its `Folder` closes."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        # Leads to this very file, and for a symlink to the link itself.
        self.path = f"/proc/self/fd/{fd}"

    def status(self) -> Status:
        """With the owner and the mode that guests see."""
        status = syscalls.statx(self.fd)
        try:
            kept = _OWNER.fullmatch(os.getxattr(self.path, OWNER_ATTRIBUTE))
        except OSError:
            return status
        if not kept:
            return status
        uid, gid = min(int(kept[1]), _NO_ID), min(int(kept[2]), _NO_ID)
        return status._replace(uid=uid, gid=gid, mode=status.mode & ~int(kept[3], 8))

    def change(self, *, uid: int | None = None, gid: int | None = None, mode: int | None = None) -> None:
        """No file becomes setuid or setgid: the host's users could run it."""
        old = self.status()
        if _is_device(old.mode):
            raise failure(errno.EPERM)
        owner = (old.uid if uid is None else uid, old.gid if gid is None else gid)
        is_folder, is_plain = stat.S_ISDIR(old.mode), stat.S_ISREG(old.mode)
        bits = stat.S_IMODE(old.mode if mode is None else mode) & ~(stat.S_ISUID if is_folder else _SET_ID)
        if self._give_to(*owner):
            if not stat.S_ISLNK(old.mode):
                os.chmod(self.path, bits)
            with suppress(OSError):
                os.removexattr(self.path, OWNER_ATTRIBUTE)
        elif is_folder or is_plain:
            needed = stat.S_IRWXU if is_folder else stat.S_IRUSR | stat.S_IWUSR
            os.chmod(self.path, bits | needed)
            self._keep_owner(owner, needed & ~bits, is_wanted=owner != (old.uid, old.gid))
        elif not stat.S_ISLNK(old.mode):  # The other kinds have no attributes, and so keep their owner.
            os.chmod(self.path, bits)

    def _give_to(self, uid: int, gid: int) -> bool:
        if os.geteuid() != 0:
            return False
        try:
            os.chown(self.path, uid, gid)
        except OSError as error:  # Root of a user namespace, or on NFS, may be as powerless as any user.
            if error.errno not in (errno.EPERM, errno.EINVAL):
                raise
            return False
        return True

    def _keep_owner(self, owner: tuple[int, int], cleared: int, *, is_wanted: bool) -> None:
        try:
            os.setxattr(self.path, OWNER_ATTRIBUTE, b"%d:%d:%o" % (*owner, cleared))
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
            if is_wanted:
                raise failure(errno.EPERM) from None

    def check_linkable(self) -> None:
        mode = os.fstat(self.fd).st_mode
        if mode & _SET_ID or _is_device(mode):
            raise failure(errno.EPERM)


class Folder:
    """Opens files for one request, and closes them all at its end. Its top may also be a single file."""

    def __init__(self, source: str) -> None:
        self._descriptors: list[int] = []
        # A guest that shares a folder further up could put a link where this one was.
        flags, resolve = os.O_PATH, syscalls.RESOLVE_NO_SYMLINKS
        self.top = self.own(syscalls.openat2(syscalls.AT_FDCWD, os.fsencode(source), flags, resolve))
        self._device: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def own(self, fd: int) -> File:
        self._descriptors.append(fd)
        return File(fd)

    def newest_change_ns(self) -> int:
        """Of the top and of all files that have been opened."""
        return max(os.fstat(fd).st_ctime_ns for fd in self._descriptors)

    def find(self, path: bytes) -> File:
        """No symlink is followed, and the last part may be one."""
        if not path:
            return self.top
        return self.own(syscalls.openat2(self.top.fd, path, os.O_PATH | os.O_NOFOLLOW, _BENEATH))

    def resolve(self, path: bytes) -> File:
        """Symlinks are followed as if the folder were the root."""
        return self.own(syscalls.openat2(self.top.fd, path, os.O_PATH, _AS_ROOT))

    def child(self, parent: File, name: bytes) -> File:
        return self.own(os.open(checked_name(name), os.O_PATH | os.O_NOFOLLOW, dir_fd=parent.fd))

    def open(self, file: File, access: int) -> File:
        """Only for a regular file: opening a device or a FIFO would reach what is behind it."""
        mode = os.fstat(file.fd).st_mode
        if not stat.S_ISREG(mode):
            raise failure(errno.EISDIR if stat.S_ISDIR(mode) else errno.EACCES)
        opened = self.own(os.open(file.path, access))
        if access != os.O_RDONLY and mode & _SET_ID:
            with suppress(PermissionError):  # The kernel clears them for all writers but root.
                os.chmod(opened.fd, stat.S_IMODE(mode) & ~_SET_ID)
        return opened

    def open_directory(self, file: File) -> File:
        return self.own(os.open(file.path, os.O_RDONLY | os.O_DIRECTORY))

    def other_device(self, status: Status) -> int:
        """0 on the folder's own file system, whose number may change when the host restarts."""
        if self._device is None:
            self._device = syscalls.statx(self.top.fd).device
        return 0 if status.device == self._device else status.device

    def identity(self, status: Status) -> int:
        """A number above 1 that a file has for life. Unlike its inode's, the next file does not get it."""
        fields = (self.other_device(status), status.inode, status.birth_ns % 2**64, stat.S_IFMT(status.mode))
        return int.from_bytes(hashlib.blake2b(struct.pack("<4Q", *fields), digest_size=8).digest()) | 2
