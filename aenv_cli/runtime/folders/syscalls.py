"""The system calls that `os` lacks. Each fails with an OSError."""

import ctypes
import functools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

AT_FDCWD = -100
RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_BENEATH, RESOLVE_IN_ROOT = 2, 4, 8, 16
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

_OPENAT2 = 437
_OPEN_HOW = struct.Struct("=QQQ")
_AT_EMPTY_PATH = 0x1000
_STATX_BASIC_AND_BIRTH = 0xFFF
_STATX = struct.Struct("=16xIIIH2xQQQ8x" + "qI4x" * 4 + "8xQ112x")
_DIRENT = struct.Struct("=QqHB")


class Status(NamedTuple):
    links: int
    uid: int
    gid: int
    mode: int
    inode: int
    size: int
    blocks: int
    atime_ns: int
    # 0 on a file system that does not record it.
    birth_ns: int
    ctime_ns: int
    mtime_ns: int
    device: int


class Listed(NamedTuple):
    inode: int
    # Where a listing goes on after this entry, also through another descriptor.
    position: int
    type: int
    name: bytes


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def _text(path: bytes) -> bytes:
    if b"\0" in path:
        raise ValueError("embedded null byte")
    return path


def openat2(folder: int, path: bytes, flags: int, resolve: int) -> int:
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, resolve)
    number, size = ctypes.c_long(_OPENAT2), ctypes.c_size_t(len(how))
    return _checked(_libc().syscall(number, ctypes.c_long(folder), _text(path), how, size))


def renameat2(folder: int, name: bytes, new_folder: int, new_name: bytes, flags: int) -> None:
    _checked(_libc().renameat2(folder, _text(name), new_folder, _text(new_name), flags))


def syncfs(fd: int) -> None:
    _checked(_libc().syncfs(fd))


def statx(fd: int) -> Status:
    buffer = ctypes.create_string_buffer(_STATX.size)
    _checked(_libc().statx(fd, b"", _AT_EMPTY_PATH, _STATX_BASIC_AND_BIRTH, buffer))
    fields = _STATX.unpack_from(buffer)
    times = (fields[at] * 10**9 + fields[at + 1] for at in range(7, 15, 2))
    return Status._make((*fields[:7], *times, fields[15]))


def getdents(fd: int, position: int, size: int) -> Iterator[Listed]:
    os.lseek(fd, position, os.SEEK_SET)
    buffer = ctypes.create_string_buffer(size)
    end = _checked(_libc().getdents64(fd, buffer, ctypes.c_size_t(size)))
    data, at = buffer.raw, 0
    while at < end:
        inode, after, length, kind = _DIRENT.unpack_from(data, at)
        yield Listed(inode, after, kind, data[at + _DIRENT.size : data.index(0, at + _DIRENT.size)])
        at += length
