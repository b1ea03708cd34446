"""Preparing a VMM's namespaces with system calls, which cost a start far less than helper programs do."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

MOUNT, UTS, IPC, PID, NET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
_READ_ONLY, _NOSUID, _REMOUNT, _BIND, _RECURSIVE, _SLAVE = 1, 2, 32, 0x1000, 0x4000, 0x80000
_libc = ctypes.CDLL(None, use_errno=True)

T = TypeVar("T")


def in_new_namespaces(work: Callable[[], T], kinds: int = 0) -> T:
    """Run `work` in a thread that has mounts of its own, and a new namespace of each of `kinds`.

    A process that it starts inherits them, and they end with that process, however it ends.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            _check(_libc.unshare(MOUNT | kinds), "make namespaces")
            _mount("", Path("/"), "", _RECURSIVE | _SLAVE)
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="namespaces").start()
    return outcome.result()


def mount_tmpfs(target: Path, options: str) -> None:
    _mount("aenv", target, "tmpfs", _NOSUID, options)


def bind(source: Path, target: Path, *, read_only: bool = False) -> None:
    _mount(source, target, "", _BIND)
    if read_only:
        _mount("", target, "", _REMOUNT | _BIND | _READ_ONLY | _NOSUID)


def copy_device(device: Path, target: Path, uid: int) -> None:
    """Make a second node of a device that `uid` owns, leaving the host's own as it is."""
    status = device.stat()
    os.mknod(target, status.st_mode & ~0o7777 | 0o600, status.st_rdev)
    os.chown(target, uid, uid)


def lend_device(device: Path, tmpfs: Path, uid: int) -> None:
    """Let `uid` open a device at its usual path, in this mount namespace only."""
    copy_device(device, tmpfs / device.name, uid)
    bind(tmpfs / device.name, device)


def _mount(source: str | Path, target: Path, kind: str, flags: int, options: str = "") -> None:
    words = (os.fsencode(source), os.fsencode(target), kind.encode())
    _check(_libc.mount(*words, ctypes.c_ulong(flags), options.encode()), f"mount {target}")


def _check(result: int, action: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {action}: {os.strerror(code)}")
