"""Putting files into a guest by Docker's rules, through the agent alone: the image needs no tar."""

import asyncio
import errno
import hashlib
import posixpath
import stat
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Self

from aenv_cli.errors import Conflict
from aenv_cli.runtime.agent import Files, GuestFileError, Owner
from aenv_cli.runtime.build.trees import GuestTree, Item, Tree, is_mounted, walk

# Hides the round trips to the guest.
_FILES_AT_ONCE = 16


@dataclass(frozen=True)
class Source:
    """A file under its name, or a folder with all that is below it."""

    tree: Tree
    name: str
    item: Item
    below: Sequence[tuple[str, Item]]

    @classmethod
    async def of(cls, tree: Tree, name: str, item: Item) -> Self:
        return cls(tree, name, item, await walk(tree, item) if item.is_folder else ())

    def fingerprint(self, *, with_owners: bool = False) -> str:
        """For files of an archive. As in Docker, their times do not count."""
        digest = hashlib.sha256()
        for path, item in self.below if self.item.is_folder else [(f"/{self.name}", self.item)]:
            owner = (item.uid, item.gid) if with_owners else ()
            facts = (path, item.mode, item.size, item.digest, item.link_target, sorted(item.xattrs.items()))
            digest.update(ascii((*facts, owner)).encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Ids:
    uid: int
    gid: int


async def make_folder(files: Files, path: str, owner: Owner | None) -> bool:
    """Make a folder and its parents where they are missing. Return whether it is new."""
    if found := await GuestTree(files).find(path):
        if not found.is_folder:
            raise Conflict(f"{path} is a file, where a folder is needed")
        return False
    await files.mkdir(path, parents=True, owner=owner, mode=0o755)
    return True


class Copy:
    """Without an `owner` or a `mode`, each file keeps its own."""

    def __init__(self, files: Files, owner: Owner | None, mode: int | None) -> None:
        self._files = files
        self._guest = GuestTree(files)
        self._owner = owner
        self._mode = mode
        # Nothing can be in the way inside these, which saves a call for each file.
        self._new_folders: set[str] = set()
        # Devices, pipes and sockets.
        self.skipped: list[str] = []

    async def place(self, source: Source, destination: str, *, into: bool) -> None:
        """A folder's content goes into `destination`. So does a file, with `into` or if that is a folder."""
        self._new_folders.clear()
        if source.item.is_folder:
            if await make_folder(self._files, destination, self._owner_of(source.item)):
                self._new_folders.add(destination)
            placed = [(posixpath.join(destination, path), item) for path, item in source.below]
        else:
            there = await self._guest.find(destination)
            path = (
                posixpath.join(destination, source.name)
                if into or (there and there.is_folder)
                else destination
            )
            await make_folder(self._files, posixpath.dirname(path), self._owner)
            placed = [(path, source.item)]
        placed = [(path, item) for path, item in placed if not is_mounted(path)]
        folders = [(path, item) for path, item in placed if item.is_folder and await self._folder(path, item)]
        await self._all(source.tree, (one for one in placed if not one[1].is_folder))
        for path, item in folders:
            await self._finish(path, item)

    def _owner_of(self, item: Item) -> Owner:
        return self._owner or item

    def _mode_of(self, item: Item) -> int:
        return stat.S_IMODE(item.mode) if self._mode is None else self._mode

    async def _in_the_way(self, path: str) -> Item | None:
        if posixpath.dirname(path) in self._new_folders:
            return None
        return await self._guest.find(path, follow=False)

    async def _folder(self, path: str, item: Item) -> bool:
        """Return False for a link to a folder, such as /bin, and for a mount point: they stay as they are."""
        there, owner = await self._in_the_way(path), self._owner_of(item)
        if there and is_mounted(f"{path}/"):
            return False
        if there and there.is_folder:
            await self._files.chown(path, owner.uid, owner.gid)
            await self._files.chmod(path, self._mode_of(item))
            return True
        if there:
            if (behind := await self._guest.find(path)) and behind.is_folder:
                return False
            await self._files.remove(path)
        await self._files.mkdir(path, owner=owner, mode=self._mode_of(item))
        self._new_folders.add(path)
        return True

    async def _all(self, tree: Tree, waiting: Iterator[tuple[str, Item]]) -> None:
        async def work() -> None:
            for path, item in waiting:
                await self._file(tree, path, item)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_FILES_AT_ONCE):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _file(self, tree: Tree, path: str, item: Item) -> None:
        if not stat.S_ISREG(item.mode) and not stat.S_ISLNK(item.mode):
            self.skipped.append(path)
            return
        if there := await self._in_the_way(path):
            if there.is_folder:
                raise Conflict(f"cannot replace the folder {path} with a file")
            await self._files.remove(path)  # Writing in place would reach what it is linked to.
        if stat.S_ISLNK(item.mode):
            await self._files.symlink(item.link_target, path, owner=self._owner_of(item))
        else:
            async with (
                self._files.writer(path, owner=self._owner_of(item), mode=self._mode_of(item)) as writer,
                aclosing(tree.content(item)) as content,
            ):
                async for data in content:
                    await writer.write(data)
            if self._mode_of(item) & (stat.S_ISUID | stat.S_ISGID):  # A write may clear them.
                await self._files.chmod(path, self._mode_of(item))
        await self._finish(path, item)

    async def _finish(self, path: str, item: Item) -> None:
        for name, value in () if stat.S_ISLNK(item.mode) else item.xattrs.items():
            try:
                await self._files.set_xattr(path, name, value)
            except GuestFileError as error:
                if error.errno != errno.ENOTSUP:  # Such as those of macOS.
                    raise
        await self._files.utime(path, item.mtime_ns, follow=False)
