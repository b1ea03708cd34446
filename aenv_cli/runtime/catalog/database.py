"""Opening the catalog, and its transactions."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_cli.errors import AenvError, CorruptData, Incompatible, NoSpace
from aenv_cli.files import sync_path
from aenv_cli.runtime.catalog.builds import BuildTable
from aenv_cli.runtime.catalog.chains import ChainTable
from aenv_cli.runtime.catalog.migration import freeing_pages_unwritten, share_chains
from aenv_cli.runtime.catalog.reserve import Reserve, keep_spare_pages
from aenv_cli.runtime.catalog.sandboxes import SandboxTable
from aenv_cli.runtime.catalog.schema import MIGRATIONS
from aenv_cli.runtime.catalog.snapshots import SnapshotTable
from aenv_cli.runtime.catalog.volumes import VolumeTable

_ROOM_FOR_SPARES = 16 << 20


class Catalog:
    """Used from the node's event loop only. A commit survives `kill -9`; after `sync`, a power cut too."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reserve = Reserve(path)
        self._reserve.before_opening()
        with self._explained("open"):
            self.db = sqlite3.connect(path, isolation_level=None)
            try:
                self._migrate()
            except BaseException:
                self.db.close()
                raise
        self.keep_room()
        self.chains = ChainTable(self.db)
        self.snapshots = SnapshotTable(self.db, self.chains)
        self.sandboxes = SandboxTable(self.db)
        self.builds = BuildTable(self.db)
        self.volumes = VolumeTable(self.db)

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code, message = (
                getattr(error, "sqlite_errorcode", 0) & 0xFF,
                f"cannot {action} {self._path}: {error}",
            )
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise NoSpace(message, hint="free some disk space") from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise CorruptData(message, hint="restore it from a backup") from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY):
                raise AenvError(
                    message, hint="check its permissions, and that no program has it open"
                ) from None
            raise

    def _migrate(self) -> None:
        (version,) = self.db.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise Incompatible(
                f"{self._path} has format {version}, and this aenv reads up to {len(MIGRATIONS)}",
                hint="upgrade aenv",
            )
        self.db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA foreign_keys=ON")
        with freeing_pages_unwritten(self.db):
            for number, script in enumerate(MIGRATIONS[version:], version + 1):
                self.db.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT")
            self._reserve.after_opening()
            share_chains(self.db)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make the block's writes happen together or not at all. The block must not await."""
        if self.db.in_transaction:
            yield
            return
        try:
            with self._explained("write"), self.db:
                self.db.execute("BEGIN IMMEDIATE")
                yield
        except BaseException:
            self.chains.clear_cache()
            raise

    def get_meta(self, key: str) -> str | None:
        row = self.db.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None

    def set_meta(self, key: str, value: str) -> None:
        with self.transaction():
            self.db.execute("REPLACE INTO meta VALUES (?, ?)", (key, value))

    def delete_meta(self, key: str) -> None:
        with self.transaction():
            self.db.execute("DELETE FROM meta WHERE key = ?", (key,))

    def meta_under(self, prefix: str) -> dict[str, str]:
        """Return the entries whose keys begin with `prefix`, by the rest of the key."""
        rows = self.db.execute("SELECT key, value FROM meta WHERE key >= ?1 AND key < ?1 || x'ff'", (prefix,))
        return {key.removeprefix(prefix): value for key, value in rows}

    def keep_room(self) -> None:
        # Without room for them, the spare pages would themselves block the log.
        if shutil.disk_usage(self._path.parent).free > _ROOM_FOR_SPARES:
            keep_spare_pages(self.db)

    def sync(self) -> None:
        """Flush every commit so far to the disk. Unlike the rest, this may be called from any thread."""
        # SQLite keeps no lock on its log, so closing a descriptor of ours drops none.
        sync_path(self._reserve.log)

    def close(self) -> None:
        self.db.close()
        self._reserve.after_closing()
