"""As much of io_uring as ublk needs. The structures are linux/io_uring.h's."""

import ctypes
import errno
import mmap
import os
import select
import struct
from contextlib import ExitStack
from pathlib import Path

import aenv_cli
from aenv_cli.architectures import HOST

# Numbers from 424 on are the same on every architecture.
_SETUP, _ENTER = 425, 426
_FENCE = Path(aenv_cli.__file__).parent / "bin" / f"aenv-fence-{HOST.traits.machine}.so"
_LARGE_ENTRIES = 1 << 10
_GET_EVENTS = 1
_POLL_ADD, _URING_CMD = 6, 46
_ENTRIES_OFFSET = 0x10000000
_PARAMETERS = struct.Struct("<III28x" + "IIII8xI12x" + "IIII4xI16x")
_ENTRY = struct.Struct("<B3xiI16xIQ8x80s")
_COMPLETION = struct.Struct("<Qi4x")
_WORD = 0xFFFFFFFF

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.argtypes = [ctypes.c_long] * 7


def _last_error() -> OSError:
    return OSError(code := ctypes.get_errno(), os.strerror(code))


class Ring:
    """For one thread, which queues at most `size` entries between two calls of `exchange`."""

    def __init__(self, size: int) -> None:
        self._fence = ctypes.PyDLL(str(_FENCE)).aenv_fence if HOST.traits.reorders_memory else lambda: None
        parameters = ctypes.create_string_buffer(_PARAMETERS.size)
        struct.pack_into("<I", parameters, 8, _LARGE_ENTRIES)
        self._fd: int = _syscall(_SETUP, size, ctypes.addressof(parameters), 0, 0, 0, 0)
        if self._fd < 0:
            raise _last_error()
        self._size, self._cq_size, _, *offsets = _PARAMETERS.unpack(parameters.raw)
        sq_head, sq_tail, _, _, array, cq_head, cq_tail, _, _, self._cq_start = offsets
        # Indexes into `_words`, through which each store is a single one.
        self._sq_head, self._sq_tail = sq_head // 4, sq_tail // 4
        self._cq_head, self._cq_tail = cq_head // 4, cq_tail // 4
        with ExitStack() as stack:
            stack.callback(os.close, self._fd)
            length = max(array + 4 * self._size, self._cq_start + _COMPLETION.size * self._cq_size)
            self._rings = stack.enter_context(mmap.mmap(self._fd, length))
            self._entries = stack.enter_context(
                mmap.mmap(self._fd, _ENTRY.size * self._size, offset=_ENTRIES_OFFSET)
            )
            self._words = stack.enter_context(memoryview(self._rings).cast("I"))
            self.close = stack.pop_all().close
        for index in range(self._size):
            self._words[array // 4 + index] = index

    def command(self, label: int, fd: int, operation: int, payload: bytes) -> None:
        self._queue(_URING_CMD, fd, operation, 0, label, payload)

    def when_readable(self, label: int, fd: int) -> None:
        self._queue(_POLL_ADD, fd, 0, select.POLLIN, label, b"")

    def _queue(self, *fields: int | bytes) -> None:
        tail = self._words[self._sq_tail]
        _ENTRY.pack_into(self._entries, tail % self._size * _ENTRY.size, *fields)
        self._words[self._sq_tail] = (tail + 1) & _WORD

    def exchange(self, timeout: float | None = None) -> list[tuple[int, int]]:
        """Submit what is queued, wait for a completion, and return the label and result of each."""
        words = self._words
        queued = (words[self._sq_tail] - words[self._sq_head]) & _WORD
        failed = _syscall(_ENTER, self._fd, queued, int(timeout is None), _GET_EVENTS, 0, 0) < 0
        if failed and ctypes.get_errno() not in (errno.EINTR, errno.EAGAIN):
            raise _last_error()
        if timeout is not None:
            poller = select.poll()
            poller.register(self._fd, select.POLLIN)
            poller.poll(timeout * 1000)
        head, tail = words[self._cq_head], words[self._cq_tail]
        # Another processor may post a completion: read it after the tail, and only then give its slot back.
        # Submissions need no fence, since the kernel reads them in this thread's own system call.
        self._fence()
        completions = [
            _COMPLETION.unpack_from(self._rings, self._cq_start + at % self._cq_size * _COMPLETION.size)
            for at in range(head, head + ((tail - head) & _WORD))
        ]
        self._fence()
        words[self._cq_head] = tail
        return completions
