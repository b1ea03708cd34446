"""The files that differ between two disks, listed as `docker diff` lists them."""

import stat
from collections.abc import Iterator

from aenv_cli.errors import CorruptData, LimitExceeded
from aenv_cli.overlaybd import WritableLayer
from aenv_cli.registry.convert.ext4 import Reader
from aenv_cli.registry.convert.htree import FOLDER_TYPE
from aenv_cli.registry.convert.inode import ROOT, Inode, Run
from aenv_cli.registry.convert.limits import MAX_CHANGES
from aenv_cli.registry.convert.recovery import replay_journal
from aenv_cli.registry.convert.suspects import Touched, find_suspects

_CHUNK_BYTES = 1 << 20
_UNKNOWN_TYPE = 0


def compare(a: WritableLayer, b: WritableLayer) -> list[tuple[str, str]]:
    """Return each path with "added", "changed" or "removed". The writable layers are scratch."""
    replayed = replay_journal(a) + replay_journal(b)
    with Reader(a) as old, Reader(b) as new:
        changes = _Comparison(old, new, Touched(a.lower, b.lower, replayed, new.block_size)).run()
    ordered = sorted(changes, key=lambda path: path.split(b"/"))
    return [(path.decode(errors="backslashreplace") or "/", changes[path]) for path in ordered]


class _Comparison:
    def __init__(self, old: Reader, new: Reader, touched: Touched) -> None:
        self._old, self._new, self._touched = old, new, touched
        self._suspects = find_suspects(old, new, touched)
        self._changes: dict[bytes, str] = {}

    def run(self) -> dict[bytes, str]:
        if self._differs(ROOT, ROOT):
            self._changes[b""] = "changed"
        # Each folder's path and inodes. One that is new has no old inode.
        pending: list[tuple[bytes, int | None, int]] = [(b"", ROOT, ROOT)]
        visited = set()
        while pending:
            path, old, new = pending.pop()
            if new in visited:
                raise CorruptData("the file system's folders form a loop")
            visited.add(new)
            pending += self._compare_folder(path, old, new)
        return self._changes

    def _compare_folder(
        self, path: bytes, old: int | None, new: int
    ) -> Iterator[tuple[bytes, int | None, int]]:
        """Record what differs in one folder, and yield its subfolders."""
        after = _entries(self._new, new)
        before = {} if old is None else after if self._is_same(old, new) else _entries(self._old, old)
        for name in before.keys() - after.keys():
            self._record(path + b"/" + name, "removed")
        for name, (number, is_folder) in after.items():
            previous, was_folder = before.get(name, (None, False))
            if previous is None:
                self._record(path + b"/" + name, "added")
            elif self._differs(previous, number):
                self._record(path + b"/" + name, "changed")
            if is_folder:
                yield path + b"/" + name, previous if was_folder else None, number

    def _record(self, path: bytes, kind: str) -> None:
        """The folders that lead to a change count as changed, all but the root."""
        while path and path not in self._changes:
            self._changes[path] = kind
            path, kind = path.rpartition(b"/")[0], "changed"
        if len(self._changes) > MAX_CHANGES:
            raise LimitExceeded(f"their differences pass the limit of {MAX_CHANGES:,} paths")

    def _is_same(self, old: int, new: int) -> bool:
        return old == new and self._suspects is not None and new not in self._suspects

    def _differs(self, old: int, new: int) -> bool:
        if self._is_same(old, new):
            return False
        before, after = self._old.inode(old), self._new.inode(new)
        if _metadata(before) != _metadata(after) or self._old.xattrs(old) != self._new.xattrs(new):
            return True
        if after.kind == stat.S_IFLNK:
            return self._old.link_target(old) != self._new.link_target(new)
        if after.kind != stat.S_IFREG:
            return False
        return any(
            self._old.read(old, offset, length) != self._new.read(new, offset, length)
            for offset, length in self._pieces_to_compare(old, new, after.size)
        )

    def _pieces_to_compare(self, old: int, new: int, size: int) -> Iterator[tuple[int, int]]:
        """Leave out holes that both have, and blocks that both take from a shared layer."""
        before, after, block_size = self._old.runs(old), self._new.runs(new), self._new.block_size
        if before is None or after is None or block_size != self._old.block_size:
            runs = {Run(0, 0, -(-size // block_size))}
        elif self._suspects is None:
            runs = {Run(run.logical, 0, run.blocks) for run in before + after}
        else:
            common = set(before) & set(after)
            runs = set(before) ^ set(after)
            runs |= {run for run in common if self._touched.overlaps([run.physical], [run.blocks])[0]}
        for start, blocks in sorted({(run.logical, run.blocks) for run in runs}):
            end = min(size, (start + blocks) * block_size)
            for offset in range(start * block_size, end, _CHUNK_BYTES):
                yield offset, min(_CHUNK_BYTES, end - offset)


def _entries(fs: Reader, folder: int) -> dict[bytes, tuple[int, bool]]:
    """Map each name to its inode, and whether that is a folder."""
    entries = {}

    def add(name: bytes, number: int, file_type: int) -> None:
        is_folder = (
            fs.inode(number).kind == stat.S_IFDIR if file_type == _UNKNOWN_TYPE else file_type == FOLDER_TYPE
        )
        entries[name] = number, is_folder

    fs.visit_folder(folder, add)
    return entries


def _metadata(inode: Inode) -> tuple[object, ...]:
    """A folder's size and time say nothing that its entries do not. Reading a file is no change."""
    if inode.kind == stat.S_IFDIR:
        return inode.mode, inode.owner
    device = bytes(inode.map)[:8] if inode.kind in (stat.S_IFCHR, stat.S_IFBLK) else b""
    return inode.mode, inode.owner, inode.size, inode.mtime, inode.mtime_extra, device
