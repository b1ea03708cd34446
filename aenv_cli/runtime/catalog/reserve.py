"""Disk space set aside for the catalog, so that removing things still works on a full disk."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

# SQLite starts its log over at 4 MiB, and keeps the file. The rest serves while it cannot.
LOG_BYTES = 6 << 20
# The log, its index, and the few folders that a node makes as it starts.
_CLOSED_BYTES = LOG_BYTES + (1 << 20)
_SPARE_BYTES, _LEAST_SPARE_PAGES = 1 << 20, 128


def keep_spare_pages(db: sqlite3.Connection) -> None:
    """Keep unused pages in the main file: while that cannot grow, the log cannot start over either."""
    with suppress(sqlite3.OperationalError):
        if db.execute("PRAGMA freelist_count").fetchone()[0] < _LEAST_SPARE_PAGES:
            db.execute("REPLACE INTO meta VALUES ('spare', zeroblob(?))", (_SPARE_BYTES,))
            db.execute("DELETE FROM meta WHERE key = 'spare'")
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


class Reserve:
    """The room is in the log while the catalog is open. Closing deletes the log, so a file stands in."""

    def __init__(self, catalog: Path) -> None:
        self.log = catalog.with_name(f"{catalog.name}-wal")
        self._stand_in = catalog.with_name(f"{catalog.name}-reserve")

    def before_opening(self) -> None:
        self._stand_in.unlink(missing_ok=True)

    def after_opening(self) -> None:
        # SQLite reads its log up to the first frame whose checksum fails, so zeros at the end are harmless.
        _allocate(self.log, LOG_BYTES)

    def after_closing(self) -> None:
        _allocate(self._stand_in, _CLOSED_BYTES)


def _allocate(path: Path, size: int) -> None:
    with suppress(OSError), open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "rb") as file:
        os.posix_fallocate(file.fileno(), 0, size)
