"""What a COPY reads from, and how its sources are picked. An archive is one such tree, a guest another."""

import errno
import posixpath
import re
import stat
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Protocol

from aenv_cli.errors import LimitExceeded
from aenv_cli.runtime.agent import Entry, Files, GuestFileError

FILE_LIMIT = 500_000
_MOUNTED = re.compile(r"/(proc|sys|dev)/.*|/etc/(hosts|hostname|resolv\.conf)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Item:
    # Absolute within its tree.
    path: str
    # With the type's bits, as in st_mode.
    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    link_target: str = ""
    xattrs: Mapping[str, bytes] = field(default_factory=dict)
    # For a file of an archive: where its content is, and the content's hash.
    offset: int = 0
    size: int = 0
    digest: bytes = b""

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Tree(Protocol):
    async def find(self, path: str, *, follow: bool = True) -> Item | None: ...

    async def children(self, folder: Item) -> list[Item]: ...

    def content(self, file: Item) -> AsyncGenerator[bytes, None]: ...


def absolute(path: str, start: str = "/") -> str:
    """As in Docker, `..` stops at the root."""
    return "/" + posixpath.normpath(posixpath.join("/", start, path)).lstrip("/")


def is_mounted(path: str) -> bool:
    """Whether a guest shows something there that is not on its disk."""
    return bool(_MOUNTED.fullmatch(path))


def has_wildcard(pattern: str) -> bool:
    return any(mark in pattern for mark in "*?[")


async def matches(tree: Tree, pattern: str) -> list[tuple[str, Item]]:
    """Return the name of each match, and what it is once links are followed."""
    paths = [absolute(pattern)]
    if has_wildcard(pattern) and not await tree.find(paths[0]):
        parts, paths = paths[0].replace("[^", "[!").split("/")[1:], ["/"]
        for part in parts:
            folders = [item for path in paths if (item := await tree.find(path)) and item.is_folder]
            children = [child for folder in folders for child in await tree.children(folder)]
            paths = [child.path for child in children if fnmatchcase(child.name, part)]
    return [(posixpath.basename(path), item) for path in paths if (item := await tree.find(path))]


async def walk(tree: Tree, top: Item) -> list[tuple[str, Item]]:
    """Return all that is below a folder, by its path from there. A folder comes before its content."""
    found: list[tuple[str, Item]] = []
    waiting = [("", top)]
    while waiting:
        prefix, folder = waiting.pop()
        for child in await tree.children(folder):
            found.append((prefix + child.name, child))
            if child.is_folder:
                waiting.append((f"{prefix}{child.name}/", child))
        if len(found) > FILE_LIMIT:
            raise LimitExceeded(f"{top.path} holds more than {FILE_LIMIT:,} files, the limit of one copy")
    return found


class GuestTree:
    def __init__(self, files: Files) -> None:
        self._files = files

    async def find(self, path: str, *, follow: bool = True) -> Item | None:
        try:
            return _item(path, await (self._files.stat if follow else self._files.lstat)(path))
        except GuestFileError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    async def children(self, folder: Item) -> list[Item]:
        if is_mounted(f"{folder.path}/"):
            return []
        entries = await self._files.listdir(folder.path)
        items = [_item(posixpath.join(folder.path, entry.name), entry) for entry in entries]
        return [item for item in items if not is_mounted(item.path) and item.path != "/lost+found"]

    async def content(self, file: Item) -> AsyncGenerator[bytes, None]:
        async with self._files.reader(file.path) as reader:
            async for data in reader:
                yield data


def _item(path: str, entry: Entry) -> Item:
    return Item(path, entry.mode, entry.uid, entry.gid, entry.mtime_ns, entry.link_target, entry.xattrs)
