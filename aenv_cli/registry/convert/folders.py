"""The names in the folders that a layer touches.

They are kept in a scratch SQLite database until the layer ends, and each changed folder is then
written once. So a lookup costs the same in any folder, and memory does not grow with the image.
"""

import sqlite3
import stat
from collections.abc import Iterator
from typing import NamedTuple

from aenv_cli.registry.convert.htree import FOLDER_TYPE, Dirent, write_folder
from aenv_cli.registry.convert.inode import ROOT
from aenv_cli.registry.convert.writer import Writer

FILE_TYPES = {
    stat.S_IFREG: 1,
    stat.S_IFDIR: FOLDER_TYPE,
    stat.S_IFCHR: 3,
    stat.S_IFBLK: 4,
    stat.S_IFIFO: 5,
    stat.S_IFLNK: 7,
}

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA temp_store = MEMORY;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -8192;
CREATE TABLE folders (inode INTEGER PRIMARY KEY, parent, changed, has_lower);
CREATE TABLE entries (folder, hash, name, inode, type, upper, PRIMARY KEY (folder, hash, name)) WITHOUT ROWID;
BEGIN;
"""
_ONE_ENTRY = "folder = ? AND hash = ? AND name = ?"
_PAGE = 256


class Child(NamedTuple):
    name: bytes
    inode: int
    file_type: int
    # Whether this layer made it or named it, which shields it from the layer's own whiteouts.
    upper: bool

    @property
    def is_folder(self) -> bool:
        return self.file_type == FOLDER_TYPE

    @property
    def is_symlink(self) -> bool:
        return self.file_type == FILE_TYPES[stat.S_IFLNK]


def open_scratch(path: str) -> sqlite3.Connection:
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript(_SCHEMA)
    return database


class Folders:
    """A folder must be entered, or added, before anything else is asked of it."""

    def __init__(self, fs: Writer, scratch: sqlite3.Connection) -> None:
        self._fs = fs
        self._run = scratch.execute
        self._last_changed = 0
        self.enter(ROOT, parent=ROOT)

    def enter(self, folder: int, *, parent: int) -> None:
        def load(name: bytes, inode: int, file_type: int) -> None:
            self._insert(folder, Child(name, inode, file_type, upper=False))

        if self._run("INSERT OR IGNORE INTO folders VALUES (?, ?, 0, 1)", (folder, parent)).rowcount:
            self._fs.visit_folder(folder, load)

    def add(self, folder: int, *, parent: int) -> None:
        self._run("INSERT INTO folders VALUES (?, ?, 1, 0)", (folder, parent))

    def forget(self, folder: int) -> None:
        self._run("DELETE FROM entries WHERE folder = ?", (folder,))
        self._run("DELETE FROM folders WHERE inode = ?", (folder,))

    def begin_sweep(self, folder: int) -> bool:
        """Tell whether lower layers' entries may be left under a folder. The caller removes them all."""
        query = "UPDATE folders SET has_lower = 0 WHERE inode = ? AND has_lower"
        return bool(self._run(query, (folder,)).rowcount)

    def find(self, folder: int, name: bytes) -> Child | None:
        query = f"SELECT name, inode, type, upper FROM entries WHERE {_ONE_ENTRY}"
        row = self._run(query, self._key(folder, name)).fetchone()
        return Child(*row) if row else None

    def children(self, folder: int) -> Iterator[Child]:
        """The caller may remove entries meanwhile."""
        query = (
            "SELECT hash, name, inode, type, upper FROM entries"
            f" WHERE folder = ? AND (hash, name) > (?, ?) ORDER BY hash, name LIMIT {_PAGE}"
        )
        after = (-1, b"")
        while rows := self._run(query, (folder, *after)).fetchall():
            yield from (Child(*row[1:]) for row in rows)
            after = rows[-1][:2]

    def link(self, folder: int, child: Child) -> None:
        self._insert(folder, child)
        self._mark_changed(folder)

    def unlink(self, folder: int, name: bytes) -> None:
        self._run(f"DELETE FROM entries WHERE {_ONE_ENTRY}", self._key(folder, name))
        self._mark_changed(folder)

    def mark_upper(self, folder: int, name: bytes) -> None:
        self._run(f"UPDATE entries SET upper = 1 WHERE {_ONE_ENTRY}", self._key(folder, name))

    def write(self) -> None:
        listing = "SELECT hash, name, inode, type FROM entries WHERE folder = ? ORDER BY hash, name"
        counting = f"SELECT count(*) FROM entries WHERE folder = ? AND type = {FOLDER_TYPE}"
        for folder, parent in self._run("SELECT inode, parent FROM folders WHERE changed"):
            (subfolders,) = self._run(counting, (folder,)).fetchone()
            entries = map(Dirent._make, self._run(listing, (folder,)))
            write_folder(self._fs, folder, parent, entries, subfolders)

    def _key(self, folder: int, name: bytes) -> tuple[int, int, bytes]:
        return folder, self._fs.name_hash(name), name

    def _insert(self, folder: int, child: Child) -> None:
        row = (*self._key(folder, child.name), *child[1:])
        self._run("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)", row)

    def _mark_changed(self, folder: int) -> None:
        if folder != self._last_changed:
            self._run("UPDATE folders SET changed = 1 WHERE inode = ?", (folder,))
            self._last_changed = folder
