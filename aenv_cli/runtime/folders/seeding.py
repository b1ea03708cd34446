"""Giving an empty folder volume what the image has at its mount point, as Docker does.

The copy is made aside and takes the empty directory's place in one rename. So it is whole or absent, and of
two sandboxes that start together only one seeds the volume.
"""

import asyncio
import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from aenv_cli.errors import NotFound
from aenv_cli.runtime.agent import Entry, Files
from aenv_cli.runtime.folders import syscalls
from aenv_cli.runtime.folders.files import File, Folder, check_reserve
from aenv_cli.runtime.folders.shares import Share
from aenv_cli.runtime.folders.trees import scratch_path
from aenv_cli.runtime.tasks import step

_ALL_LEVELS = 4096
# Devices, FIFOs and sockets are left out.
_KINDS = (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK)


async def seed(files: Files, share: Share, scratch_root: Path) -> None:
    """The guest must not have mounted the share yet."""
    try:
        top = await files.stat(share.target)
    except NotFound:
        return
    if not stat.S_ISDIR(top.mode):
        return
    listed = await files.listdir(share.target, depth=_ALL_LEVELS)
    entries = [one for one in listed if stat.S_IFMT(one.mode) in _KINDS]
    with step(f"copy the image's {share.target} into its volume"):
        async with scratch_path(scratch_root) as copy:
            copy.mkdir()
            for entry in entries:
                await _copy(files, share, entry, copy)
            await asyncio.to_thread(_finish, copy, [top, *entries], share.source)


async def _copy(files: Files, share: Share, entry: Entry, copy: Path) -> None:
    """The listing is a guest's, so no link in it is followed."""
    above, name = os.path.split(os.fsencode(entry.name))
    with Folder(str(copy)) as folder:
        parent = folder.find(above).fd
        check_reserve(parent, share.reserve)
        if stat.S_ISDIR(entry.mode):
            os.mkdir(name, stat.S_IRWXU, dir_fd=parent)
        elif stat.S_ISLNK(entry.mode):
            os.symlink(entry.link_target, name, dir_fd=parent)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(name, flags, stat.S_IRUSR | stat.S_IWUSR, dir_fd=parent), "wb") as file:
                async with files.reader(f"{share.target}/{entry.name}") as reader:
                    async for data in reader:
                        check_reserve(parent, share.reserve)
                        await asyncio.to_thread(file.write, data)


def _finish(copy: Path, entries: list[Entry], source: str) -> None:
    for entry in entries:
        with Folder(str(copy)) as folder:
            _set_attributes(folder.find(os.fsencode(entry.name)), entry)
    above, name = os.path.split(source)
    with Folder(str(copy)) as folder, Folder(above) as parent:
        # Otherwise a power cut could leave a volume of empty files, which nothing would seed again.
        if any(entry.size for entry in entries if stat.S_ISREG(entry.mode)):
            syscalls.syncfs(folder.open_directory(folder.top).fd)
        try:
            os.rename(copy, name, dst_dir_fd=parent.top.fd)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:  # Another has written to it meanwhile.
                raise


def _set_attributes(file: File, entry: Entry) -> None:
    with suppress(PermissionError):  # The host's file system may know no owners.
        file.change(uid=entry.uid, gid=entry.gid, mode=entry.mode)
    os.utime(file.path, ns=(entry.mtime_ns, entry.mtime_ns))
