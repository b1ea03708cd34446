"""The names in the folders that a layer touches.

They are kept in a scratch SQLite database until the layer ends, and each changed folder is then
written once. So a lookup costs the same in any folder, and memory does not grow with the image.
Of a large folder from a lower layer, the database holds only the names that this layer asks about.
"""

import sqlite3
import stat
from collections.abc import Iterator
from typing import NamedTuple

from aenv_cli.registry.convert.htree import FOLDER_TYPE, Dirent, write_folder
from aenv_cli.registry.convert.indexed import REMOVED, IndexedFolder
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
# With more changes than this for each of its blocks, a folder is written whole: it is quicker, and tighter.
_CHANGES_PER_BLOCK = 32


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
        self._partly_read: dict[int, IndexedFolder] = {}
        self.enter(ROOT, parent=ROOT)

    def enter(self, folder: int, *, parent: int) -> None:
        if self._run("INSERT OR IGNORE INTO folders VALUES (?, ?, 0, 1)", (folder, parent)).rowcount:
            if indexed := IndexedFolder.open(self._fs, folder):
                self._partly_read[folder] = indexed
            else:
                self._read_whole(folder)

    def add(self, folder: int, *, parent: int) -> None:
        self._run("INSERT INTO folders VALUES (?, ?, 1, 0)", (folder, parent))

    def forget(self, folder: int) -> None:
        self._partly_read.pop(folder, None)
        self._run("DELETE FROM entries WHERE folder = ?", (folder,))
        self._run("DELETE FROM folders WHERE inode = ?", (folder,))

    def begin_sweep(self, folder: int) -> bool:
        """Tell whether lower layers' entries may be left under a folder. The caller removes them all."""
        query = "UPDATE folders SET has_lower = 0 WHERE inode = ? AND has_lower"
        return bool(self._run(query, (folder,)).rowcount)

    def find(self, folder: int, name: bytes) -> Child | None:
        query = f"SELECT name, inode, type, upper FROM entries WHERE {_ONE_ENTRY}"
        key = self._key(folder, name)
        if row := self._run(query, key).fetchone():
            child = Child(*row)
            return None if child.inode == REMOVED else child
        if (indexed := self._partly_read.get(folder)) and (entry := indexed.find(*key[1:])):
            self._insert(folder, child := Child(*entry[1:], upper=False))
            return child
        return None

    def children(self, folder: int) -> Iterator[Child]:
        """The caller may remove entries meanwhile."""
        query = (
            "SELECT hash, name, inode, type, upper FROM entries"
            f" WHERE folder = ? AND (hash, name) > (?, ?) ORDER BY hash, name LIMIT {_PAGE}"
        )
        if folder in self._partly_read:
            self._read_whole(folder)
        after = (-1, b"")
        while rows := self._run(query, (folder, *after)).fetchall():
            yield from (Child(*row[1:]) for row in rows)
            after = rows[-1][:2]

    def link(self, folder: int, child: Child) -> None:
        self._insert(folder, child)
        self._mark_changed(folder)

    def unlink(self, folder: int, name: bytes) -> None:
        if folder in self._partly_read:
            self._insert(folder, Child(name, REMOVED, 0, upper=True))
        else:
            self._run(f"DELETE FROM entries WHERE {_ONE_ENTRY}", self._key(folder, name))
        self._mark_changed(folder)

    def mark_upper(self, folder: int, name: bytes) -> None:
        self._run(f"UPDATE entries SET upper = 1 WHERE {_ONE_ENTRY}", self._key(folder, name))

    def write(self) -> None:
        listing = "SELECT hash, name, inode, type FROM entries WHERE folder = ? ORDER BY hash, name"
        counting = "SELECT count(*) FROM entries WHERE folder = ?"
        for folder, parent in self._run("SELECT inode, parent FROM folders WHERE changed"):
            if indexed := self._partly_read.get(folder):
                (changes,) = self._run(counting, (folder,)).fetchone()
                if changes <= _CHANGES_PER_BLOCK * indexed.blocks.count:
                    indexed.change(map(Dirent._make, self._run(listing, (folder,))), parent=parent)
                    continue
                self._read_whole(folder)
            (subfolders,) = self._run(f"{counting} AND type = {FOLDER_TYPE}", (folder,)).fetchone()
            entries = map(Dirent._make, self._run(listing, (folder,)))
            write_folder(self._fs, folder, parent, entries, subfolders)

    def _read_whole(self, folder: int) -> None:
        def load(name: bytes, inode: int, file_type: int) -> None:
            row = (*self._key(folder, name), inode, file_type)
            self._run("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, 0)", row)

        self._fs.visit_folder(folder, load)
        if self._partly_read.pop(folder, None):
            self._run(f"DELETE FROM entries WHERE folder = ? AND inode = {REMOVED}", (folder,))

    def _key(self, folder: int, name: bytes) -> tuple[int, int, bytes]:
        return folder, self._fs.name_hash(name), name

    def _insert(self, folder: int, child: Child) -> None:
        row = (*self._key(folder, child.name), *child[1:])
        self._run("INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)", row)

    def _mark_changed(self, folder: int) -> None:
        if folder != self._last_changed:
            self._run("UPDATE folders SET changed = 1 WHERE inode = ?", (folder,))
            self._last_changed = folder
