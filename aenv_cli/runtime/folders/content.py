"""A folder volume's files as callers reach them without a sandbox. Calls block.

A guest may change the folder meanwhile. Symlinks are followed as if the folder were the root.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from aenv_cli.errors import InvalidInput, LimitExceeded
from aenv_cli.runtime.agent.errors import file_error
from aenv_cli.runtime.folders import syscalls
from aenv_cli.runtime.folders.files import File, Folder, failure
from aenv_cli.runtime.folders.syscalls import Status

MAX_LISTING = 200_000
# As in E2B, any user of a sandbox may change what was put there from outside.
FILE_MODE, DIRECTORY_MODE = 0o666, 0o777
# The default user of E2B's templates.
DEFAULT_ID = 1000


class Item(NamedTuple):
    path: str
    status: Status
    # Of a symlink.
    target: str | None


class Attributes(NamedTuple):
    uid: int | None = None
    gid: int | None = None
    mode: int | None = None

    def or_defaults(self, mode: int) -> "Attributes":
        defaults = (DEFAULT_ID, DEFAULT_ID, mode)
        return Attributes(
            *(default if own is None else own for own, default in zip(self, defaults, strict=True))
        )

    def give_to(self, file: File) -> None:
        file.change(uid=self.uid, gid=self.gid, mode=self.mode)


class Content:
    """One path of a folder volume."""

    def __init__(self, source: Path, path: str) -> None:
        if "\0" in path:
            raise InvalidInput(f"{path[:80]!r} holds a NUL character", hint="no path can hold one")
        self._source = str(source)
        self.path = posixpath.normpath("/" + path.lstrip("/"))
        self._parent, self._name = map(os.fsencode, posixpath.split(self.path))

    @contextmanager
    def _folder(self, action: str) -> Iterator[Folder]:
        try:
            with Folder(self._source) as folder:
                yield folder
        except OSError as error:
            raise file_error(f"{action} {self.path!r}", error.errno or errno.EIO) from None

    def _unfollowed(self, folder: Folder) -> File:
        return folder.child(folder.resolve(self._parent), self._name) if self._name else folder.top

    def stat(self) -> Item:
        with self._folder("look at") as folder:
            return _item(self.path, self._unfollowed(folder))

    def change(self, attributes: Attributes) -> Item:
        with self._folder("change") as folder:
            attributes.give_to(folder.resolve(os.fsencode(self.path)))
            return _item(self.path, self._unfollowed(folder))

    def open(self) -> BinaryIO:
        with self._folder("read") as folder:
            file = folder.open(folder.resolve(os.fsencode(self.path)), os.O_RDONLY)
            return open(os.dup(file.fd), "rb", 0)

    def listing(self, depth: int) -> list[Item]:
        items: list[Item] = []
        with self._folder("list") as folder:
            for item in self._walk(folder.resolve(os.fsencode(self.path)), self.path, depth):
                if len(items) == MAX_LISTING:
                    raise LimitExceeded(
                        f"cannot list {self.path!r}: it has over {MAX_LISTING:,} entries, the limit",
                        hint="list a folder further down, or to a smaller depth",
                    )
                items.append(item)
        return items

    def _walk(self, directory: File, path: str, depth: int) -> Iterator[Item]:
        for name in sorted(os.listdir(f"{directory.path}/")):
            with suppress(FileNotFoundError), Folder(self._source) as folder:
                child = folder.child(directory, os.fsencode(name))
                yield (item := _item(posixpath.join(path, name), child))
                if depth > 1 and stat.S_ISDIR(item.status.mode):
                    yield from self._walk(child, item.path, depth - 1)

    def make_directory(self, attributes: Attributes, *, force: bool) -> Item:
        """With `force` its parents are made too, and one that exists stays as it is."""
        with self._folder("make the directory") as folder:
            parent = self._parent_directory(folder, attributes, make=force)
            try:
                _make_directory(folder, parent, self._name or b".", attributes)
            except FileExistsError:
                if not (force and stat.S_ISDIR(folder.resolve(os.fsencode(self.path)).status().mode)):
                    raise
            return _item(self.path, self._unfollowed(folder))

    def _parent_directory(self, folder: Folder, attributes: Attributes, *, make: bool) -> File:
        if not make:
            return folder.resolve(self._parent)
        parent, path = folder.top, b""
        for name in filter(None, self._parent.split(b"/")):
            with suppress(FileExistsError):
                _make_directory(folder, parent, name, attributes._replace(mode=None))
            parent = folder.resolve(path := path + b"/" + name)
        return parent

    def check_writable(self, *, force: bool) -> None:
        """Refuse, ahead of an upload, most of what `place` would."""
        with self._folder("write") as folder:
            if not force:
                folder.resolve(self._parent)
            with suppress(FileNotFoundError):
                is_directory = stat.S_ISDIR(self._unfollowed(folder).status().mode)
                if is_directory or not force:
                    raise failure(errno.EISDIR if is_directory else errno.EEXIST)

    def place(self, upload: Path, attributes: Attributes, *, force: bool) -> Item:
        """Move a finished file here. With `force` it replaces another, and its parents are made."""
        with self._folder("write") as folder:
            file = folder.own(os.open(upload, os.O_RDONLY))
            attributes.or_defaults(FILE_MODE).give_to(file)
            os.fsync(file.fd)
            parent = self._parent_directory(folder, attributes, make=force)
            flags = 0 if force else syscalls.RENAME_NOREPLACE
            syscalls.renameat2(syscalls.AT_FDCWD, bytes(upload), parent.fd, self._name, flags)
            os.fsync(folder.open_directory(parent).fd)
            return _item(self.path, file)

    def move_out(self, destination: Path) -> None:
        """Take it, with all below it, out of every guest's reach."""
        if not self._name:
            raise InvalidInput("cannot remove the top of a volume", hint="remove its entries, or the volume")
        with self._folder("remove") as folder:
            os.rename(self._name, destination, src_dir_fd=folder.resolve(self._parent).fd)


def _make_directory(folder: Folder, parent: File, name: bytes, attributes: Attributes) -> None:
    os.mkdir(name, stat.S_IRWXU, dir_fd=parent.fd)
    attributes.or_defaults(DIRECTORY_MODE).give_to(folder.child(parent, name))


def _item(path: str, file: File) -> Item:
    status = file.status()
    return Item(path, status, os.readlink("", dir_fd=file.fd) if stat.S_ISLNK(status.mode) else None)
