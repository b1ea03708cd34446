"""Opening the catalog, and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_cli.errors import CorruptData, Incompatible, NoSpace
from aenv_cli.files import sync_path
from aenv_cli.runtime.catalog.sandboxes import SandboxTable
from aenv_cli.runtime.catalog.schema import MIGRATIONS
from aenv_cli.runtime.catalog.snapshots import SnapshotTable


class Catalog:
    """Used from the node's event loop only. A commit survives `kill -9`; after `sync`, a power cut too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.db = sqlite3.connect(path, isolation_level=None)
        try:
            self._migrate()
        except BaseException:
            self.db.close()
            raise
        self.snapshots = SnapshotTable(self.db)
        self.sandboxes = SandboxTable(self.db)

    def _migrate(self) -> None:
        try:
            (version,) = self.db.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise CorruptData(f"cannot open {self._path}: {error}", hint="restore it from a backup") from None
        if version > len(MIGRATIONS):
            raise Incompatible(
                f"{self._path} has format {version}, and this aenv reads up to {len(MIGRATIONS)}",
                hint="upgrade aenv",
            )
        self.db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA foreign_keys=ON")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self.db.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the block's writes happen together or not at all. The block must not await."""
        if self.db.in_transaction:
            yield
            return
        try:
            with self.db:
                self.db.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise NoSpace(f"cannot write {self._path}: {error}", hint="free some disk space") from None
            raise

    def get_meta(self, key: str) -> str | None:
        row = self.db.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def set_meta(self, key: str, value: str) -> None:
        self.db.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def delete_meta(self, key: str) -> None:
        self.db.execute("DELETE FROM meta WHERE key = ?", (key,))

    def meta_under(self, prefix: str) -> dict[str, str]:
        """Return the entries whose keys begin with `prefix`, by the rest of the key."""
        rows = self.db.execute("SELECT key, value FROM meta WHERE key >= ?1 AND key < ?1 || x'ff'", (prefix,))
        return {key.removeprefix(prefix): value for key, value in rows}

    def sync(self) -> None:
        """Flush every commit so far to the disk. Unlike the rest, this may be called from any thread."""
        # SQLite keeps no lock on its log, so closing a descriptor of ours drops none.
        sync_path(self._path.with_name(f"{self._path.name}-wal"))

    def close(self) -> None:
        self.db.close()
