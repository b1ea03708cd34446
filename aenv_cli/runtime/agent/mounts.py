"""Mounting in a guest that is running."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from aenv_cli.runtime.agent.channel import SLOW_CALL_SECONDS, Request, call
from aenv_cli.runtime.agent.errors import file_error, nonsense
from aenv_cli.runtime.agent.link import Link
from aenv_cli.runtime.agent.models import Mount
from aenv_cli.runtime.agent.wire import Op, pack

# The flags of mount(2).
_NO_SETUID, _NO_DEVICES, _NO_PROGRAMS = 2, 4, 8
_READ_ONLY, _REMOUNT, _NO_ACCESS_TIMES, _BIND = 1, 32, 1024, 4096
_VOLUME_READ_ONLY, _VOLUME_SEED = 1, 2
# The options that are flags: each with its bit, and whether it sets or clears that.
_FLAGS = {
    word: (bit, word == setting)
    for setting, clearing, bit in (
        ("ro", "rw", _READ_ONLY),
        ("nosuid", "suid", _NO_SETUID),
        ("nodev", "dev", _NO_DEVICES),
        ("noexec", "exec", _NO_PROGRAMS),
        ("noatime", "atime", _NO_ACCESS_TIMES),
    )
    for word in (setting, clearing)
}
# A line of /proc/PID/mountinfo.
_LINE = re.compile(
    r"[^ ]+ [^ ]+ [^ ]+ (?P<root>[^ ]+) (?P<point>[^ ]+) .*? - (?P<kind>[^ ]+) (?P<source>[^ ]*) .*"
)


class Mounted(NamedTuple):
    source: str
    kind: str
    # The folder of its file system that it shows, and where.
    root: str
    point: str


class Mounts:
    """A target must exist. Every failure in the guest is a GuestFileError."""

    def __init__(self, link: Link) -> None:
        self._link = link

    async def mount(
        self, source: str, target: str, kind: str, options: str = "", *, read_only: bool = False
    ) -> None:
        await self._mount(source, target, kind, options, _NO_ACCESS_TIMES | _READ_ONLY * read_only)

    async def bind(self, source: str, target: str, *, read_only: bool = False) -> None:
        """Show a file or a folder at a second path, where it stays even if its first is unmounted."""
        await self._mount(source, target, "", "", _BIND)
        if read_only:
            await self._mount(source, target, "", "", _BIND | _REMOUNT | _READ_ONLY)

    async def tmpfs(self, target: str, options: Sequence[str]) -> None:
        """The options are those of mount(8). Of two that conflict, the later wins."""
        is_set = dict(_FLAGS[one] for one in options if one in _FLAGS)
        rest = ",".join(one for one in options if one not in _FLAGS)
        await self._mount("tmpfs", target, "tmpfs", rest, sum(bit for bit in is_set if is_set[bit]))

    async def resize(self, target: str, size: int) -> None:
        """Give a tmpfs room for so many bytes."""
        await self._mount("", target, "", f"size={size}", _REMOUNT | _NO_SETUID | _NO_DEVICES)

    async def _mount(self, source: str, target: str, kind: str, options: str, flags: int) -> None:
        payload = pack(source, target, kind, options, flags)
        await call(
            self._link, Request(Op.MOUNT, payload, f"mount at {target!r}", file_error), SLOW_CALL_SECONDS
        )

    async def volume(self, name: str, mount: Mount, *, seed: bool) -> None:
        """This one makes its target. With `seed`, an empty volume gets a copy of what the mount covers."""
        flags = _VOLUME_READ_ONLY * mount.read_only | _VOLUME_SEED * seed
        part = f"folder {mount.sub_path!r} of " if mount.sub_path else ""
        payload = pack(mount.device, mount.path, mount.sub_path, flags)
        request = Request(Op.MOUNT_VOLUME, payload, f"mount {part}volume {name} at {mount.path}", file_error)
        await call(self._link, request, SLOW_CALL_SECONDS)

    async def flush(self, device: str, path: str, *, empty_journal: bool) -> None:
        request = Request(Op.FLUSH_VOLUME, pack(device, path, empty_journal), f"flush {path}", file_error)
        await call(self._link, request, SLOW_CALL_SECONDS)

    async def unmount(self, target: str) -> None:
        """A disk that nothing else uses is flushed by the time this returns."""
        request = Request(Op.UNMOUNT, pack(target), f"unmount {target!r}", file_error)
        await call(self._link, request, SLOW_CALL_SECONDS)

    async def table(self) -> list[Mounted]:
        """List the mounts that commands see, and those that lie hidden under them."""
        text = (await call(self._link, Request(Op.MOUNT_TABLE, b"", "list the mounts"))).text()
        return [_mounted(line) for line in text.split("\n") if line]


def _mounted(line: str) -> Mounted:
    if not (match := _LINE.fullmatch(line)):
        raise nonsense("a mount that cannot be read")
    fields = match.group(*Mounted._fields)
    return Mounted(*(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), one) for one in fields))
