"""What each request of a guest does to a shared folder. The guest is untrusted, and so is every field.

Nothing here is needed for the next request. A node's ID is its file's identity, and comes with the path where
it was last seen. A handle holds its own access mode. ESTALE makes the guest's kernel look a path up again.
"""

import errno
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from aenv_cli.runtime.agent.folders import MAX_READ
from aenv_cli.runtime.folders import fuse, syscalls
from aenv_cli.runtime.folders.files import File, Folder, checked_name, failure
from aenv_cli.runtime.folders.fuse import Opcode, Request
from aenv_cli.runtime.folders.handles import Handles
from aenv_cli.runtime.folders.journal import Entry
from aenv_cli.runtime.folders.syscalls import Status

_MOVED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ESTALE)
_KINDS_OF_MKNOD = (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)
# How far other writers' data may have pushed back an append that was cut off.
_APPEND_SEARCH = 1 << 20


class Operation:
    def __init__(
        self, request: Request, folder: Folder, handles: Handles, journal: Entry, *, is_writable: bool
    ) -> None:
        self._request = request
        self._folder = folder
        self._handles = handles
        self._journal = journal
        self._is_writable = is_writable

    def _at(self, path: bytes, node: int) -> File:
        try:
            file = self._folder.find(path)
        except OSError as error:
            raise failure(errno.ESTALE) if error.errno in _MOVED else error from None
        if node != fuse.TOP and self._identity(file) != node:
            raise failure(errno.ESTALE)
        return file

    def _node(self) -> File:
        return self._at(self._request.path, self._request.node)

    def _node_even_if_gone(self) -> File:
        try:
            return self._node()
        except OSError:
            if (fd := self._handles.any_of(self._request.folder, self._request.node)) is None:
                raise
            return self._folder.own(fd)

    def _identity(self, file: File) -> int:
        return self._folder.identity(syscalls.statx(file.fd))

    def _identity_of(self, parent: File, name: bytes) -> int:
        try:
            return self._identity(self._folder.child(parent, name))
        except FileNotFoundError:
            return 0

    def _inode(self, status: Status) -> int:
        """The guest sees one file system, so the files of a mount below the folder need other numbers."""
        return (
            status.inode ^ hash((device,)) % 2**64
            if (device := self._folder.other_device(status))
            else status.inode
        )

    def _entry(self, file: File) -> bytes:
        status = file.status()
        return fuse.entry_out(self._folder.identity(status), status, self._inode(status))

    def _attributes(self, file: File) -> bytes:
        status = file.status()
        # A single file that is shared has no name whose look-up would refresh it.
        may_cache = self._request.node != fuse.TOP or stat.S_ISDIR(status.mode)
        return fuse.attr_out(status, self._inode(status), may_cache=may_cache)

    def _opened(self, handle: int) -> File:
        if (fd := self._handles.get(self._request.folder, handle)) is not None:
            return self._folder.own(fd)
        file = self._folder.open(self._node(), handle & fuse.O_ACCMODE if self._is_writable else os.O_RDONLY)
        self._handles.add(self._request.folder, handle, self._request.node, file.fd)
        return file

    def _new_handle(self, node: int, file: File, flags: int) -> bytes:
        handle = (self._request.serial << 2 | flags & fuse.O_ACCMODE) % 2**64
        self._handles.add(self._request.folder, handle, node, file.fd)
        # Where an append lands is not known to the guest, so its cache must not keep one.
        return fuse.OPEN_OUT.pack(handle, fuse.OPEN_DIRECT_IO if flags & fuse.O_APPEND else 0)

    def lookup(self) -> bytes:
        (name,) = self._request.names()
        return self._entry(self._folder.child(self._node(), name))

    def getattr(self) -> bytes:
        return self._attributes(self._node_even_if_gone())

    def readlink(self) -> bytes:
        return os.readlink(b"", dir_fd=self._node().fd)

    def statfs(self) -> bytes:
        disk = os.statvfs(self._folder.top.fd)
        counts = (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree)
        return fuse.STATFS_OUT.pack(*counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def readdir(self) -> bytes:
        _, position, size, _ = fuse.TRANSFER_IN.unpack_from(self._request.arguments)
        size, listing = min(size, MAX_READ), bytearray()
        for entry in syscalls.getdents(self._folder.open_directory(self._node()).fd, position, size):
            if len(listing) + len(item := fuse.dirent(entry)) > size:
                break
            listing += item
        return bytes(listing)

    def open(self) -> bytes:
        (flags,) = fuse.OPEN_IN.unpack_from(self._request.arguments)
        if flags & fuse.O_ACCMODE and not self._is_writable:
            raise failure(errno.EROFS)
        file = self._folder.open(self._node(), flags & fuse.O_ACCMODE)
        return self._new_handle(self._request.node, file, flags)

    def reopen(self) -> bytes:
        self._opened(*fuse.HANDLE.unpack_from(self._request.arguments))
        return b""

    def release(self) -> bytes:
        self._handles.remove(self._request.folder, *fuse.HANDLE.unpack_from(self._request.arguments))
        return b""

    def read(self) -> bytes:
        handle, offset, size, _ = fuse.TRANSFER_IN.unpack_from(self._request.arguments)
        return os.pread(self._opened(handle).fd, min(size, MAX_READ), offset)

    def fsync(self) -> bytes:
        os.fsync(self._opened(*fuse.HANDLE.unpack_from(self._request.arguments)).fd)
        return b""

    def fsyncdir(self) -> bytes:
        os.fsync(self._folder.open_directory(self._node()).fd)
        return b""

    def write(self) -> bytes:
        handle, offset, _, flags = fuse.TRANSFER_IN.unpack_from(self._request.arguments)
        fd, data = self._opened(handle).fd, self._request.arguments[fuse.TRANSFER_IN.size :]
        written = self._append(File(fd), data) if flags & fuse.O_APPEND else os.pwrite(fd, data, offset)
        return fuse.WRITE_OUT.pack(written)

    def _append(self, file: File, data: bytes) -> int:
        """At the end that the host's file has, so that several guests can write one log."""
        if (size := self._journal.note(os.fstat(file.fd).st_size)) is not None:
            since = os.pread(self._folder.open(file, os.O_RDONLY).fd, len(data) + _APPEND_SEARCH, size)
            if data in since:
                return len(data)
            if since and data.startswith(since):  # A kill can cut a write short between two pages.
                return len(since)
        return os.pwritev(file.fd, [data], 0, os.RWF_APPEND)

    def setattr(self) -> bytes:
        fields = fuse.SETATTR_IN.unpack_from(self._request.arguments)
        valid, handle, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = fields
        file = self._opened(handle) if valid & fuse.SET_HANDLE else self._node_even_if_gone()
        if valid & fuse.SET_SIZE:
            # With O_TRUNC, a file that was opened for reading is cut too.
            can_write = valid & fuse.SET_HANDLE and handle & fuse.O_ACCMODE
            os.ftruncate((file if can_write else self._folder.open(file, os.O_WRONLY)).fd, size)
        if valid & (fuse.SET_MODE | fuse.SET_UID | fuse.SET_GID):
            file.change(
                uid=uid if valid & fuse.SET_UID else None,
                gid=gid if valid & fuse.SET_GID else None,
                mode=mode if valid & fuse.SET_MODE else None,
            )
        if valid & fuse.SET_ATIME_NOW and valid & fuse.SET_MTIME_NOW:
            os.utime(file.path)
        elif valid & (fuse.SET_ATIME | fuse.SET_MTIME) and not valid & fuse.SET_SIZE:
            old, now = file.status(), time.time_ns()
            accessed = now if valid & fuse.SET_ATIME_NOW else atime * 10**9 + atime_ns
            modified = now if valid & fuse.SET_MTIME_NOW else mtime * 10**9 + mtime_ns
            accessed = accessed if valid & fuse.SET_ATIME else old.atime_ns
            os.utime(file.path, ns=(accessed, modified if valid & fuse.SET_MTIME else old.mtime_ns))
        return self._attributes(file)

    def _make(self, name: bytes, make: Callable[[int], object]) -> tuple[File, File]:
        """Return the directory and its new file. `make` gets the directory's descriptor."""
        parent = self._node()
        now = self._identity_of(parent, name)
        is_made = self._journal.note(now) == 0 and now
        if not is_made:
            make(parent.fd)
        return parent, self._folder.child(parent, name)

    def _hand_over(self, parent: File, file: File, mode: int) -> None:
        """Give a new file to its maker, and to the group of a setgid directory."""
        above = parent.status()
        gid = above.gid if above.mode & stat.S_ISGID else self._request.gid
        with suppress(PermissionError):  # The host's file system may know no owners or modes.
            file.change(uid=self._request.uid, gid=gid, mode=mode | above.mode & stat.S_ISGID)

    def mkdir(self) -> bytes:
        (mode,) = fuse.MKDIR_IN.unpack_from(self._request.arguments)
        (name,) = self._request.names(fuse.MKDIR_IN.size)
        parent, file = self._make(name, lambda fd: os.mkdir(name, stat.S_IRWXU, dir_fd=fd))
        self._hand_over(parent, file, mode)
        return self._entry(file)

    def _make_node(self, name: bytes, mode: int) -> tuple[File, File]:
        if (kind := stat.S_IFMT(mode & 0xFFFF)) not in _KINDS_OF_MKNOD:
            raise failure(errno.EPERM)
        return self._make(name, lambda fd: os.mknod(name, kind | stat.S_IRUSR | stat.S_IWUSR, dir_fd=fd))

    def mknod(self) -> bytes:
        (mode,) = fuse.MKNOD_IN.unpack_from(self._request.arguments)
        (name,) = self._request.names(fuse.MKNOD_IN.size)
        parent, file = self._make_node(name, mode)
        self._hand_over(parent, file, mode)
        return self._entry(file)

    def create(self) -> bytes:
        flags, mode = fuse.CREATE_IN.unpack_from(self._request.arguments)
        (name,) = self._request.names(fuse.CREATE_IN.size)

        def make(fd: int) -> None:
            os.close(os.open(name, os.O_CREAT | os.O_EXCL, stat.S_IRUSR | stat.S_IWUSR, dir_fd=fd))

        try:
            parent, file = self._make(name, make)
        except FileExistsError:
            # Another has made it since the guest looked. The guest must open it, with the checks that takes.
            raise failure(errno.EEXIST if flags & fuse.O_EXCL else errno.ESTALE) from None
        opened = self._folder.open(file, flags & fuse.O_ACCMODE)
        self._hand_over(parent, file, mode)
        return self._entry(file) + self._new_handle(self._identity(file), opened, flags)

    def symlink(self) -> bytes:
        name, target = self._request.names()
        parent, file = self._make(name, lambda fd: os.symlink(target, name, dir_fd=fd))
        self._hand_over(parent, file, 0o777)
        return self._entry(file)

    def link(self) -> bytes:
        old = self._at(self._request.other_path, *fuse.NODE.unpack_from(self._request.arguments))
        old.check_linkable()
        (name,) = self._request.names(fuse.NODE.size)
        _, file = self._make(name, lambda fd: os.link(old.path, name, dst_dir_fd=fd, follow_symlinks=True))
        return self._entry(file)

    def remove(self) -> bytes:
        parent, (name,) = self._node(), self._request.names()
        now = self._identity_of(parent, name)
        if (self._journal.note(now) or now) == now:
            (os.rmdir if self._request.opcode == Opcode.RMDIR else os.unlink)(name, dir_fd=parent.fd)
        return b""

    def rename(self) -> bytes:
        """The agent gets the nodes that have moved: to the new name, and in an exchange to the old."""
        request, has_flags = self._request, self._request.opcode == Opcode.RENAME2
        fields = fuse.RENAME2_IN if has_flags else fuse.NODE
        node, flags, *_ = (*fields.unpack_from(request.arguments), 0)
        if flags & ~(syscalls.RENAME_NOREPLACE | syscalls.RENAME_EXCHANGE):  # A whiteout is a device.
            raise failure(errno.EINVAL)
        name, new_name = map(checked_name, request.names(fields.size))
        parent, new_parent = self._node(), self._at(request.other_path, node)
        moved = self._identity_of(parent, name)
        if (before := self._journal.note(moved)) and before != moved:
            moved = before
        else:
            syscalls.renameat2(parent.fd, name, new_parent.fd, new_name, flags)
        exchanged = self._identity_of(parent, name) if flags & syscalls.RENAME_EXCHANGE else 0
        return fuse.NODE.pack(moved) + fuse.NODE.pack(exchanged)


QUESTIONS: dict[int, Callable[[Operation], bytes]] = {
    Opcode.LOOKUP: Operation.lookup,
    Opcode.GETATTR: Operation.getattr,
    Opcode.READLINK: Operation.readlink,
    Opcode.STATFS: Operation.statfs,
    Opcode.READDIR: Operation.readdir,
    Opcode.OPEN: Operation.open,
    Opcode.REOPEN: Operation.reopen,
    Opcode.RELEASE: Operation.release,
    Opcode.READ: Operation.read,
    Opcode.FSYNC: Operation.fsync,
    Opcode.FSYNCDIR: Operation.fsyncdir,
}
CHANGES: dict[int, Callable[[Operation], bytes]] = {
    Opcode.WRITE: Operation.write,
    Opcode.SETATTR: Operation.setattr,
    Opcode.MKDIR: Operation.mkdir,
    Opcode.MKNOD: Operation.mknod,
    Opcode.CREATE: Operation.create,
    Opcode.SYMLINK: Operation.symlink,
    Opcode.LINK: Operation.link,
    Opcode.UNLINK: Operation.remove,
    Opcode.RMDIR: Operation.remove,
    Opcode.RENAME: Operation.rename,
    Opcode.RENAME2: Operation.rename,
}
