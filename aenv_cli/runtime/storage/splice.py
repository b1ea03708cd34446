"""Answering a FUSE read from the layers' own page cache, with one copy in place of two."""

import fcntl
import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from aenv_cli.overlaybd.chain import Piece

# Below this, the extra system calls cost more than the copy.
LEAST_BYTES = 64 << 10
# What Linux gives any user. A reply's header takes a page of it, and each piece may begin inside one.
_PIPE_BYTES = 1 << 20
MOST_BYTES = _PIPE_BYTES // 2


class Splicer:
    """Threads may share it. Each borrows a pipe, and there are never more pipes than CPUs."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, int]] = []
        self._allowance = threading.Semaphore(os.cpu_count() or 1)

    def send(self, fuse: int, header: bytes, pieces: Sequence[Piece]) -> bool:
        """Return False if nothing was sent, and the reply must be copied after all."""
        if not (pipe := self._borrow()):
            return False
        try:
            total = os.write(pipe[1], header)
            for layer, position, length in pieces:
                assert layer.fd is not None
                moved = os.splice(layer.fd, pipe[1], length, position, flags=os.SPLICE_F_NONBLOCK)
                if moved != length:  # The pipe is full, or the file is cut short.
                    raise BlockingIOError
                total += length
            os.splice(pipe[0], fuse, total)
        except OSError:
            self._drop(pipe)  # It may still hold a part of the reply.
            return False
        self._idle.append(pipe)
        return True

    def _borrow(self) -> tuple[int, int] | None:
        with suppress(IndexError):
            return self._idle.pop()
        if not self._allowance.acquire(blocking=False):
            return None
        try:
            pipe = os.pipe2(os.O_CLOEXEC)
        except OSError:
            self._allowance.release()
            return None
        try:
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        except OSError:  # The user's pipes are over their limit. The allowance is not given back.
            for fd in pipe:
                os.close(fd)
            return None
        return pipe

    def _drop(self, pipe: tuple[int, int]) -> None:
        for fd in pipe:
            os.close(fd)
        self._allowance.release()
