"""Applying one OCI layer to an ext4 file system."""

import sqlite3
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from aenv_cli.errors import AenvError, CorruptData, LimitExceeded, NoSpace
from aenv_cli.registry.convert import limits
from aenv_cli.registry.convert.device import BLOCK, Disk
from aenv_cli.registry.convert.folders import FILE_TYPES, Child, Folders
from aenv_cli.registry.convert.inode import MAP_BYTES, ROOT, Inode
from aenv_cli.registry.convert.libext2fs import LARGER_DISK_HINT
from aenv_cli.registry.convert.tar import CHUNK_BYTES, HARD_LINK, Entry, TarReader, shown
from aenv_cli.registry.convert.writer import Writer
from aenv_cli.registry.convert.xattrs import permissions_and_xattrs

_WHITEOUT = b".wh."
_OPAQUE = b".wh..wh..opq"
_AUFS_METADATA = b".wh..wh."
_ZEROS = bytes(CHUNK_BYTES + BLOCK)


def unpack(disk: Disk, archive: BinaryIO, scratch: sqlite3.Connection) -> None:
    with Writer(disk) as fs:
        fs.require_known_layout()
        reader = TarReader(archive)
        tree = Tree(fs, scratch)
        for entry in reader:
            try:
                tree.apply(entry, reader.content(entry))
            except AenvError as error:
                raise type(error)(f"{shown(entry.path)}: {error.message}", hint=error.hint) from error
        tree.write()
        fs.commit()


class Tree:
    """Folders keep their times when entries come and go in them."""

    def __init__(self, fs: Writer, scratch: sqlite3.Connection) -> None:
        self._fs = fs
        self._folders = Folders(fs, scratch)
        # Archives list a folder's entries together, so most paths need no walk.
        self._last_parent: tuple[list[bytes], int] | None = None

    def write(self) -> None:
        self._folders.write()

    def apply(self, entry: Entry, content: Iterable[tuple[int, bytes]]) -> None:
        parts = _split(entry.path)
        if not parts:
            if entry.kind != stat.S_IFDIR:
                raise CorruptData("the root must be a folder")
            self._update_folder(ROOT, entry)
        elif parts[-1] == _OPAQUE:
            if folder := self._resolve(parts[:-1]):
                self._sweep([folder])
        elif parts[0].startswith(_AUFS_METADATA):
            return
        elif parts[-1].startswith(_WHITEOUT):
            self.white_out(parts[:-1], parts[-1].removeprefix(_WHITEOUT))
        else:
            self._place(self._parent_for(parts[:-1], entry), _checked_name(parts[-1]), entry, content)

    def white_out(self, parents: list[bytes], name: bytes) -> None:
        if (folder := self._resolve(parents)) and (child := self._folders.find(folder, name)):
            self._sweep(self._remove_lower(folder, [child]))

    def _sweep(self, folders: list[int]) -> None:
        """Remove all that lower layers have under the folders."""
        while folders:
            folder = folders.pop()
            if self._folders.begin_sweep(folder):
                folders += self._remove_lower(folder, self._folders.children(folder))

    def _remove_lower(self, folder: int, children: Iterable[Child]) -> list[int]:
        """Return the folders among the children that stay, since this layer has named them."""
        spared = []
        for child in children:
            if not child.upper:
                self._folders.unlink(folder, child.name)
                self._release(folder, child)
            elif child.is_folder:
                self._folders.enter(child.inode, parent=folder)
                spared.append(child.inode)
        return spared

    def _parent_for(self, parts: list[bytes], entry: Entry) -> int:
        if self._last_parent is None or self._last_parent[0] != parts:
            folder = self._resolve(parts, making_way_for=entry)
            if folder is None:
                raise CorruptData("a part of its path is not a folder")
            self._last_parent = parts, folder
        return self._last_parent[1]

    def _resolve(self, parts: list[bytes], making_way_for: Entry | None = None) -> int | None:
        """Find a folder, following symlinks as if the image's root were the machine's."""
        trail: list[Child] = []
        missing: list[bytes] = []
        pending, hops, followed = parts[::-1], 0, b""
        while pending:
            name, folder = pending.pop(), trail[-1].inode if trail else ROOT
            if name == b"..":
                del (missing or trail)[-1:]
            elif missing or (child := self._folders.find(folder, name)) is None:
                missing.append(name)
            elif child.is_symlink:
                hops += 1
                if hops > limits.MAX_SYMLINK_HOPS:
                    raise LimitExceeded(f"its path passes the limit of {limits.MAX_SYMLINK_HOPS} symlinks")
                target = self._fs.link_target(child.inode)
                followed = _checked_path(followed + target)
                if target.startswith(b"/"):
                    trail.clear()
                pending += (part for part in reversed(target.split(b"/")) if part not in (b"", b"."))
            elif child.is_folder:
                self._folders.enter(child.inode, parent=folder)
                trail.append(child)
            else:
                return None
        if making_way_for:
            return self._make_way(trail, missing, making_way_for.modified_ns)
        return None if missing else trail[-1].inode if trail else ROOT

    def _make_way(self, trail: list[Child], missing: list[bytes], time_ns: int) -> int:
        folder = ROOT
        for child in trail:
            if not child.upper:
                self._folders.mark_upper(folder, child.name)
            folder = child.inode
        for name in missing:
            implied = Entry(name, stat.S_IFDIR, 0o755, (0, 0), modified_ns=time_ns, accessed_ns=time_ns)
            folder = self._place(folder, _checked_name(name), implied, ())
        return folder

    def _place(self, folder: int, name: bytes, entry: Entry, content: Iterable[tuple[int, bytes]]) -> int:
        old = self._folders.find(folder, name)
        if old and old.is_folder and entry.kind == stat.S_IFDIR:
            self._update_folder(old.inode, entry)
            self._folders.mark_upper(folder, name)
            return old.inode
        # A link is counted before the old entry goes, which may hold its target. A file comes
        # after, so that it can have the old one's room.
        linked = self._add_link(entry.target) if entry.kind == HARD_LINK else None
        if old:
            self._release(folder, old)
        if linked:
            number, file_type = linked.inode, linked.file_type
        else:
            number, file_type = self._create(folder, entry, content), FILE_TYPES[entry.kind]
        self._folders.link(folder, Child(name, number, file_type, upper=True))
        return number

    def _add_link(self, target: bytes) -> Child:
        parts = _split(target)
        folder = self._resolve(parts[:-1])
        child = self._folders.find(folder, parts[-1]) if folder and parts else None
        if child is None or child.is_folder:
            raise CorruptData(f"it is a hard link to {shown(target)}, which is no file in the image")
        inode = self._fs.inode(child.inode)
        if inode.links >= limits.MAX_HARD_LINKS:
            raise LimitExceeded(f"its target passes the limit of {limits.MAX_HARD_LINKS:,} hard links")
        inode.links += 1
        self._fs.write_inode(child.inode, inode)
        return child

    def _create(self, parent: int, entry: Entry, content: Iterable[tuple[int, bytes]]) -> int:
        number, inode = self._fs.new_inode(entry.kind), Inode(links=1)
        xattrs = _describe(inode, entry)
        if entry.kind == stat.S_IFREG:
            if sum(length for _, length in entry.regions) > self._fs.free_bytes:
                raise NoSpace("the image does not fit on the virtual disk", hint=LARGER_DISK_HINT)
            inode.size = entry.size
            self._fs.write_inode_with_runs(number, inode, self._fs.write_content(_whole_blocks(content)))
        elif entry.kind == stat.S_IFLNK:
            self._write_symlink(number, inode, entry.target)
        elif entry.kind == stat.S_IFDIR:
            self._fs.write_inode_with_runs(number, inode, [])
            self._folders.add(number, parent=parent)
        else:
            major, minor = entry.device
            if not (0 <= major < 1 << 12 and 0 <= minor < 1 << 20):
                raise CorruptData(f"Linux has no device number {major}:{minor}")
            inode.set_device(major, minor)
            self._fs.write_inode(number, inode)
        self._fs.add_xattrs(number, xattrs)
        return number

    def _write_symlink(self, number: int, inode: Inode, target: bytes) -> None:
        if not target:
            raise CorruptData("it is a symlink without a target")
        inode.size = len(_checked_path(target))
        if len(target) < MAP_BYTES:
            inode.set_map(target)
            self._fs.write_inode(number, inode)
        else:
            self._fs.write_inode_with_runs(
                number, inode, self._fs.write_content(_whole_blocks([(0, target)]))
            )

    def _update_folder(self, number: int, entry: Entry) -> None:
        inode = self._fs.inode(number)
        self._fs.clear_xattrs(number, inode)
        xattrs = _describe(inode, entry)
        self._fs.write_inode(number, inode)
        self._fs.add_xattrs(number, xattrs)

    def _release(self, parent: int, top: Child) -> None:
        """Drop one link to a file, or a folder with all that is in it."""
        if not top.is_folder:
            return self._drop_link(top)
        self._last_parent = None
        pending = [(parent, top.inode)]
        while pending:
            parent, folder = pending.pop()
            self._folders.enter(folder, parent=parent)
            for child in self._folders.children(folder):
                if child.is_folder:
                    pending.append((folder, child.inode))
                else:
                    self._drop_link(child)
            self._folders.forget(folder)
            self._fs.free_inode(folder, self._fs.inode(folder))
        return None

    def _drop_link(self, child: Child) -> None:
        if child.is_symlink:
            self._last_parent = None
        inode = self._fs.inode(child.inode)
        if inode.links > 1:
            inode.links -= 1
            self._fs.write_inode(child.inode, inode)
        else:
            self._fs.free_inode(child.inode, inode)


def _describe(inode: Inode, entry: Entry) -> dict[bytes, bytes]:
    """Copy the entry's mode, owner and times to the inode, and return the xattrs to add."""
    if not all(0 <= number < 1 << 32 for number in entry.owner):
        raise CorruptData("its owner or group does not fit in 32 bits")
    permissions, xattrs = permissions_and_xattrs(entry)
    inode.mode = entry.kind | permissions
    inode.owner = entry.owner
    inode.set_times(modified_ns=entry.modified_ns, accessed_ns=entry.accessed_ns)
    return xattrs


def _split(path: bytes) -> list[bytes]:
    """Clean a path by its text alone, as Docker does. `..` stops at the root."""
    parts: list[bytes] = []
    for part in _checked_path(path).split(b"/"):
        if part == b"..":
            del parts[-1:]
        elif part not in (b"", b"."):
            parts.append(part)
    return parts


def _checked_path(path: bytes) -> bytes:
    if len(path) > limits.MAX_PATH_BYTES:
        raise LimitExceeded(f"a path passes the limit of {limits.MAX_PATH_BYTES:,} bytes")
    return path


def _checked_name(name: bytes) -> bytes:
    if len(name) > limits.MAX_NAME_BYTES:
        raise LimitExceeded(f"a name passes the limit of {limits.MAX_NAME_BYTES} bytes")
    return name


def _whole_blocks(content: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    """Regroup a file's pieces into whole blocks, each group with its block number. Zeros stay holes."""
    for block, data in _aligned(content):
        if not _ZEROS.startswith(data):
            yield block, data + bytes(-len(data) % BLOCK)


def _aligned(content: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    # `held` starts at `block`, and waits since the next piece may begin in its last block.
    block, held = 0, b""
    for offset, data in content:
        next_block, skip = divmod(offset, BLOCK)
        finished = (next_block - block) * BLOCK
        yield block, held[:finished]
        block, held = next_block, held[finished:].ljust(skip, b"\0") + data
    yield block, held
