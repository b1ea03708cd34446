"""Answering a FUSE read from the layers' own page cache, with one copy in place of two."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from aenv_cli.overlaybd.chain import Piece

# Below this, the extra system calls cost more than the copy.
LEAST_BYTES = 64 << 10
# What Linux gives any user. A reply's header takes a page of it, and each piece may begin inside one.
_PIPE_BYTES = 1 << 20
MOST_BYTES = _PIPE_BYTES // 2
_MOST_PIPES = 8


class Splicer:
    """Threads may share it. One that finds no free pipe copies its reply."""

    def __init__(self) -> None:
        self._idle: list[tuple[int, int]] = []
        for _ in range(min(_MOST_PIPES, os.cpu_count() or 1)):
            self._add_pipe()

    def send(self, fuse: int, header: bytes, pieces: Sequence[Piece]) -> bool:
        """Return False if nothing was sent, and the reply must be copied after all."""
        try:
            pipe = self._idle.pop()
        except IndexError:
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
            _close(pipe)  # It may still hold a part of the reply.
            self._add_pipe()
            return False
        self._idle.append(pipe)
        return True

    def _add_pipe(self) -> None:
        with suppress(OSError), ExitStack() as undo:
            undo.callback(_close, pipe := os.pipe())
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            undo.pop_all()
            self._idle.append(pipe)


def _close(pipe: tuple[int, int]) -> None:
    for fd in pipe:
        os.close(fd)
