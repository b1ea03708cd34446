"""Answers one machine's requests. Calls block, and may come from several threads."""

import errno
import posixpath
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from aenv_cli.runtime.folders import fuse
from aenv_cli.runtime.folders.files import Folder, check_reserve, failure
from aenv_cli.runtime.folders.fuse import Opcode, Request
from aenv_cli.runtime.folders.handles import Handles
from aenv_cli.runtime.folders.journal import read_journal
from aenv_cli.runtime.folders.operations import CHANGES, QUESTIONS, Operation
from aenv_cli.runtime.folders.shares import Share

_MALFORMED = (struct.error, ValueError, OverflowError)
_TAKE_SPACE = (Opcode.WRITE, Opcode.CREATE, Opcode.MKDIR, Opcode.MKNOD, Opcode.SYMLINK, Opcode.LINK)
_READ_NOTHING = (Opcode.RELEASE, Opcode.REOPEN, Opcode.STATFS)
# Files get their times from a clock that lags by up to one tick of the kernel.
_TICK_SECONDS = 0.02


class FileServer:
    def __init__(self, shares: Sequence[Share], machine_folder: Path) -> None:
        self._shares = shares
        self._journal = read_journal(machine_folder)
        self._handles = Handles()
        self._watched_since_ns = 0
        # The first path that a guest has used, and that had changed since `watch`.
        self.changed = ""

    def watch(self) -> None:
        """From now on, note the use of a file or a directory that changes after this moment."""
        self._watched_since_ns = time.time_ns()
        time.sleep(_TICK_SECONDS)

    def has_begun(self, slot: int, request: Request) -> bool:
        """Whether this change was asked for before, of this node or of an earlier one."""
        return self._journal[slot].serial == request.serial

    def answer(self, slot: int, request: Request) -> bytes:
        """Return an errno, and after a 0 what the guest's kernel expects."""
        if request.opcode in CHANGES:
            return self._journal[slot].once(request.serial, lambda: self._outcome(slot, request))
        return self._outcome(slot, request)

    def _outcome(self, slot: int, request: Request) -> bytes:
        try:
            return fuse.ERROR.pack(0) + self._run(slot, request)
        except OSError as error:
            return fuse.ERROR.pack(error.errno or errno.EIO)
        except _MALFORMED:
            return fuse.ERROR.pack(errno.EINVAL)

    def _run(self, slot: int, request: Request) -> bytes:
        if not (run := QUESTIONS.get(request.opcode) or CHANGES.get(request.opcode)):
            raise failure(errno.ENOSYS)  # The guest's kernel then does without, or does it by itself.
        if request.folder >= len(self._shares):
            raise failure(errno.EINVAL)
        share = self._shares[request.folder]
        if request.opcode in CHANGES and not share.is_writable:
            raise failure(errno.EROFS)
        with Folder(share.source) as folder:
            if request.opcode in _TAKE_SPACE:
                check_reserve(folder.top.fd, share.reserve)
            journal = self._journal[slot]
            with self._watching(share, request, folder):
                return run(Operation(request, folder, self._handles, journal, is_writable=share.is_writable))

    @contextmanager
    def _watching(self, share: Share, request: Request, folder: Folder) -> Iterator[None]:
        """It looks afterwards: a write changes the ctime before the data, and nobody can set that back."""
        has_moved = False
        try:
            yield
        except OSError as error:
            has_moved = error.errno == errno.ESTALE
            raise
        finally:
            is_watched = self._watched_since_ns and not self.changed and request.opcode not in _READ_NOTHING
            if is_watched and (has_moved or folder.newest_change_ns() > self._watched_since_ns):
                self.changed = posixpath.join(share.target, request.path.decode(errors="replace")).rstrip("/")

    def close(self) -> None:
        self._handles.close()
