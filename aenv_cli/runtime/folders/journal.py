"""The last change that each slot has asked for, so that a node's death neither loses one nor repeats it.

A guest sends an unanswered request again to the next node. That one finds the answer here, or, if the last
node died in the middle of the change, what it saw just before.
"""

import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from aenv_cli.runtime.agent.folders import SLOTS

FILE_NAME = "folders-1.journal"
# Serial, whether there is a note, the note, and the answer. No kill tears it: it lies within a page.
_RECORD = struct.Struct("<Q?Q239p")


@dataclass
class Entry:
    _path: Path
    _slot: int
    serial: int = 0
    _has_note: bool = False
    _note: int = 0
    _answer: bytes = b""
    # A request may come again over a new session while its first run is still waiting for the disk.
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def once(self, serial: int, change: Callable[[], bytes]) -> bytes:
        with self._lock:
            if serial != self.serial:
                self.serial, self._has_note, self._answer = serial, False, b""
            if not self._answer:
                self._answer = change()
                with suppress(OSError):  # The change is made, and the guest must hear of it.
                    self._save()
            return self._answer

    def note(self, state: int) -> int | None:
        """Record a sign of how things are before the change. Return an interrupted attempt's, if any."""
        if self._has_note:
            return self._note
        self._has_note, self._note = True, state
        self._save()
        return None

    def _save(self) -> None:
        record = _RECORD.pack(self.serial, self._has_note, self._note, self._answer)
        with open(self._path, "r+b", 0, opener=_open) as file:
            os.pwrite(file.fileno(), record, self._slot * _RECORD.size)


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def read_journal(machine_folder: Path) -> list[Entry]:
    """Return an entry for each slot. A journal ends with its machine: a capture waits for all answers."""
    path, size = machine_folder / FILE_NAME, SLOTS * _RECORD.size
    with open(path, "r+b", 0, opener=_open) as file:
        data = file.read(size).ljust(size, b"\0")
        # Written out now, a full disk cannot keep a guest from deleting its files.
        os.pwrite(file.fileno(), data, 0)
    return [Entry(path, slot, *fields) for slot, fields in enumerate(_RECORD.iter_unpack(data))]
