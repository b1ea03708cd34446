"""The part of libext2fs that we call. Its ABI is the same from e2fsprogs 1.46 to 1.47."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_long, c_size_t, c_void_p
from ctypes import c_uint32 as u32
from ctypes import c_uint64 as u64
from functools import cache
from typing import Any

from aenv_cli.errors import AenvError, CorruptData, LimitExceeded, MissingDependency, NoSpace

MAGIC_IO_CHANNEL = 2133571333
MAGIC_IO_MANAGER = 2133571335
UNIMPLEMENTED = 2133571408
EXTENT_NO_NEXT = 2133571452
_BLOCK_ALLOC_FAIL = 2133571400
_INODE_ALLOC_FAIL = 2133571401
_EA_NO_SPACE = 2133571491
_EIO = 5

E2FSPROGS_HINT = "install the package e2fsprogs"
LARGER_DISK_HINT = "ask for a larger disk with --disk-size"


class Handle(Structure):
    """The first fields of `struct struct_ext2_filsys`."""

    _fields_ = (
        ("magic", c_long),
        ("io", c_void_p),
        ("flags", c_int),
        ("device_name", c_char_p),
        ("super", c_void_p),
        ("blocksize", u32),
        ("fragsize", c_int),
        ("group_desc_count", u32),
        ("desc_blocks", ctypes.c_ulong),
        ("group_desc", c_void_p),
        ("inode_blocks_per_group", u32),
    )


class Extent(Structure):
    _fields_ = (("physical", u64), ("logical", u64), ("count", u32), ("flags", u32))


DirentVisitor = CFUNCTYPE(c_int, u32, c_int, c_void_p, c_int, c_int, c_void_p, c_void_p)
XattrVisitor = CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t, c_void_p)

_ptr = c_void_p
# A result of `_CHECKED` is an error code, which becomes an exception.
_CHECKED = object()
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "open2": (_CHECKED, c_char_p, c_char_p, c_int, c_int, u32, _ptr, POINTER(_ptr)),
    "close2": (_CHECKED, _ptr, c_int),
    "free": (None, _ptr),
    "read_bitmaps": (_CHECKED, _ptr),
    "blocks_count": (u64, _ptr),
    "free_blocks_count": (u64, _ptr),
    "bg_flags": (ctypes.c_uint16, _ptr, u32),
    "bg_flags_set": (None, _ptr, u32, ctypes.c_uint16),
    "bg_itable_unused": (u32, _ptr, u32),
    "group_desc_csum_set": (None, _ptr, u32),
    "inode_table_loc": (u64, _ptr, u32),
    "new_inode": (_CHECKED, _ptr, u32, c_int, _ptr, POINTER(u32)),
    "inode_alloc_stats2": (None, _ptr, u32, c_int, c_int),
    "read_inode_full": (_CHECKED, _ptr, u32, _ptr, c_int),
    "write_inode_full": (_CHECKED, _ptr, u32, _ptr, c_int),
    "inode_has_valid_blocks2": (c_int, _ptr, _ptr),
    "iblk_add_blocks": (_CHECKED, _ptr, _ptr, u64),
    "new_range": (_CHECKED, _ptr, c_int, u64, u64, _ptr, POINTER(u64), POINTER(u64)),
    "block_alloc_stats_range": (None, _ptr, u64, u32, c_int),
    "punch": (_CHECKED, _ptr, u32, _ptr, _ptr, u64, u64),
    "bmap2": (_CHECKED, _ptr, u32, _ptr, _ptr, c_int, u64, _ptr, POINTER(u64)),
    "extent_open2": (_CHECKED, _ptr, u32, _ptr, POINTER(_ptr)),
    "extent_get": (c_long, _ptr, c_int, POINTER(Extent)),
    "extent_insert": (_CHECKED, _ptr, c_int, POINTER(Extent)),
    "extent_fix_parents": (_CHECKED, _ptr),
    "extent_free": (None, _ptr),
    "file_open2": (_CHECKED, _ptr, u32, _ptr, c_int, POINTER(_ptr)),
    "file_llseek": (_CHECKED, _ptr, u64, c_int, _ptr),
    "file_read": (_CHECKED, _ptr, _ptr, u32, POINTER(u32)),
    "file_close": (c_long, _ptr),
    "dir_iterate2": (_CHECKED, _ptr, u32, c_int, _ptr, DirentVisitor, _ptr),
    "read_dir_block4": (_CHECKED, _ptr, u64, _ptr, c_int, u32),
    "write_dir_block4": (_CHECKED, _ptr, u64, _ptr, c_int, u32),
    "dirhash": (_CHECKED, c_int, c_char_p, c_int, c_char_p, POINTER(u32), _ptr),
    "xattrs_open": (_CHECKED, _ptr, u32, POINTER(_ptr)),
    "xattrs_read": (_CHECKED, _ptr),
    "xattrs_iterate": (_CHECKED, _ptr, XattrVisitor, _ptr),
    "xattr_set": (_CHECKED, _ptr, c_char_p, c_char_p, c_size_t),
    "xattrs_close": (c_long, POINTER(_ptr)),
    "free_ext_attr": (_CHECKED, _ptr, u32, _ptr),
}

# An exception cannot pass through C, so a callback leaves it here for `check`.
_callback_failures: list[BaseException] = []


def guarded(callback: Callable[..., int | None]) -> Callable[..., int]:
    """Wrap a function that C calls, so that its exception reaches the Python caller of that C."""

    def call(*arguments: object) -> int:
        try:
            return callback(*arguments) or 0
        except BaseException as failure:
            _callback_failures.append(failure)
            return _EIO

    return call


def check(code: int, *_call: object) -> int:
    if _callback_failures:
        failure = _callback_failures[0]
        _callback_failures.clear()
        raise failure
    if code:
        raise _error(code)
    return code


def _error(code: int) -> AenvError:
    if code == _BLOCK_ALLOC_FAIL:
        return NoSpace("the image does not fit on the virtual disk", hint=LARGER_DISK_HINT)
    if code == _INODE_ALLOC_FAIL:
        return NoSpace("the virtual disk has no room for more files", hint=LARGER_DISK_HINT)
    if code == _EA_NO_SPACE:
        return LimitExceeded("its extended attributes pass ext4's limit of 4 KiB for one file")
    return CorruptData(f"the ext4 file system is unreadable: {library().message(code).decode()}")


class Library:
    """The functions of `_SIGNATURES` as attributes, without the prefix `ext2fs_`."""

    def __init__(self) -> None:
        try:
            shared = ctypes.CDLL("libext2fs.so.2")
        except OSError as error:
            raise MissingDependency(f"libext2fs is missing: {error}", hint=E2FSPROGS_HINT) from error
        shared.initialize_ext2_error_table()
        self.message = shared.error_message
        self.message.restype, self.message.argtypes = c_char_p, [c_long]
        self._shared = shared

    def __getattr__(self, name: str) -> Any:
        result, *arguments = _SIGNATURES[name]
        function = self._shared[f"ext2fs_{name}"]
        function.argtypes = arguments
        function.restype = c_long if result is _CHECKED else result
        if result is _CHECKED:
            function.errcheck = check  # type: ignore[assignment]
        setattr(self, name, function)
        return function


@cache
def library() -> Library:
    return Library()
