"""The requests that a guest's agent passes on, and their answers: FUSE 7.31, with paths added."""

import struct
from enum import IntEnum
from typing import NamedTuple, Self

from aenv_cli.runtime.folders.syscalls import Listed, Status

TOP = 1
# The bits of a file's flags that are the same on every architecture.
O_ACCMODE, O_EXCL, O_TRUNC, O_APPEND = 0o3, 0o200, 0o1000, 0o2000
OPEN_DIRECT_IO = 1
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME, SET_HANDLE, SET_ATIME_NOW, SET_MTIME_NOW = (
    1 << bit for bit in range(9)
)

ERROR = struct.Struct("<I")
HANDLE = NODE = struct.Struct("<Q")
OPEN_IN = struct.Struct("<I4x")
MKDIR_IN = struct.Struct("<I4x")
MKNOD_IN = struct.Struct("<I12x")
CREATE_IN = struct.Struct("<II8x")
RENAME2_IN = struct.Struct("<QI4x")
# Handle, offset, size, and the file's flags.
TRANSFER_IN = struct.Struct("<QqI12xI4x")
# Which fields count, handle, size, atime, mtime, their nanoseconds, mode, uid, gid.
SETATTR_IN = struct.Struct("<I4xQq8xqq8xII4xI4xII4x")
OPEN_OUT = struct.Struct("<QI4x")
WRITE_OUT = struct.Struct("<I4x")
STATFS_OUT = struct.Struct("<5Q3I28x")

_HEAD = struct.Struct("<QQIIII")
_ATTRIBUTES = struct.Struct("<3Q3q3I4I4xI4x")
_ENTRY_OUT = struct.Struct("<Q24x4xI")
_ATTR_OUT = struct.Struct("<8xI4x")
_DIRENT = struct.Struct("<QqII")
# Each use of a path asks for its names again, and gets fresh attributes with them. So this only bounds what
# a program sees through a file that it holds open.
_ATTRIBUTES_VALID_NS = 100_000_000
_BLOCK_SIZE = 128 << 10


class Opcode(IntEnum):
    LOOKUP = 1
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    READDIR = 28
    FSYNCDIR = 30
    CREATE = 35
    RENAME2 = 45
    # The agent's own: a file that was opened in an earlier session is still in use.
    REOPEN = 1024


class Request(NamedTuple):
    # No two requests of a guest have the same. One that is sent again keeps its own.
    serial: int
    node: int
    opcode: int
    # The folder's place in the list that the guest was given.
    folder: int
    uid: int
    gid: int
    # Where the guest last saw the node, and a rename's new directory or the file that gets a link.
    path: bytes
    other_path: bytes
    arguments: bytes

    @classmethod
    def decode(cls, message: bytes) -> Self:
        """Raises ValueError or struct.error."""
        path, other_path, arguments = message[_HEAD.size :].split(b"\0", 2)
        return cls._make((*_HEAD.unpack_from(message), path, other_path, arguments))

    def encode(self) -> bytes:
        return _HEAD.pack(*self[:6]) + b"\0".join(self[6:])

    def names(self, start: int = 0) -> list[bytes]:
        return self.arguments[start:].split(b"\0")[:-1]


def _attributes(status: Status, inode: int) -> bytes:
    times = [divmod(one, 10**9) for one in (status.atime_ns, status.mtime_ns, status.ctime_ns)]
    seconds, nanoseconds = zip(*times, strict=True)
    owner = (status.mode, status.links, status.uid, status.gid)
    return _ATTRIBUTES.pack(inode, status.size, status.blocks, *seconds, *nanoseconds, *owner, _BLOCK_SIZE)


def entry_out(node: int, status: Status, inode: int) -> bytes:
    return _ENTRY_OUT.pack(node, _ATTRIBUTES_VALID_NS) + _attributes(status, inode)


def attr_out(status: Status, inode: int, *, may_cache: bool) -> bytes:
    return _ATTR_OUT.pack(_ATTRIBUTES_VALID_NS * may_cache) + _attributes(status, inode)


def dirent(entry: Listed) -> bytes:
    padding = bytes(-len(entry.name) % 8)
    return _DIRENT.pack(entry.inode, entry.position, len(entry.name), entry.type) + entry.name + padding
