"""Sends seeded, mostly ill-formed requests to the host's side. `python -m tests.folders.fuzz ROOT SEED COUNT`

It needs a mount namespace of its own, and shuts itself into ROOT, so a guard that fails harms nothing else.
"""

import json
import os
import random
import stat
import struct
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from aenv_cli.runtime.agent.folders import MAX_READ, SLOTS
from aenv_cli.runtime.folders import Share, fuse
from aenv_cli.runtime.folders.fuse import Opcode, Request
from aenv_cli.runtime.folders.server import FileServer
from tests.folders.guest import names, setattr_in, transfer
from tests.fuzz.test_parsers import mutated

SECRET = b"not for the guest"
SHARES = [Share("/host/open", "/a"), Share("/host/closed", "/b", read_only=True), Share("/host/single", "/c")]
_NAMES = (b"a", b"b", b"dir", b"file", b"up", b"out", b"secret", b"fifo")
_ODD_NAMES = (b"", b".", b"..", b"../secret", b"/host", b"/host/secret", b"\xff", b"n" * 300)
_NUMBERS = (0, 0, 1, 2, 3, 4096, 2**31 - 1, 2**32 - 1)
_MODES = (0, 0o644, 0o755, 0o6777, 0o1777)
_KINDS = (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFDIR)
_REQUESTS_A_ROUND = 250


class Fuzzer:
    def __init__(self, seed: int) -> None:
        self._chance = random.Random(seed)
        self._pick = self._chance.choice
        self._handles = [0, 1, 2]

    def _name(self) -> bytes:
        return self._pick(_ODD_NAMES if self._chance.random() < 0.15 else _NAMES)

    def _path(self) -> bytes:
        return b"/".join(self._name() for _ in range(self._pick((0, 0, 1, 1, 1, 2, 3))))

    def _arguments(self, opcode: int) -> bytes:
        pick, name, top = self._pick, names(self._name()), fuse.NODE.pack(fuse.TOP)
        handle, flags, mode = pick(self._handles), pick((0, 1, 2, 3, 0o1102, 0o2001)), pick(_MODES)
        number, other = pick(_NUMBERS), pick(_NUMBERS)
        return {
            Opcode.SETATTR: setattr_in(pick(range(512)), size=number, mode=mode, uid=number, gid=other),
            Opcode.SYMLINK: name + names(self._path()),
            Opcode.MKNOD: fuse.MKNOD_IN.pack(pick(_KINDS) | mode) + name,
            Opcode.MKDIR: fuse.MKDIR_IN.pack(mode) + name,
            Opcode.CREATE: fuse.CREATE_IN.pack(flags, mode) + name,
            Opcode.RENAME: top + name + names(self._name()),
            Opcode.RENAME2: fuse.RENAME2_IN.pack(fuse.TOP, pick(range(5))) + name + names(self._name()),
            Opcode.LINK: top + name,
            Opcode.OPEN: fuse.OPEN_IN.pack(flags),
            Opcode.WRITE: transfer(handle, number, flags=flags) + b"data",
            **dict.fromkeys((Opcode.READ, Opcode.READDIR), transfer(handle, number, other)),
            **dict.fromkeys((Opcode.RELEASE, Opcode.FSYNC, Opcode.REOPEN), fuse.HANDLE.pack(handle)),
        }.get(opcode, name)

    def send(self, server: FileServer, serial: int) -> tuple[int, bytes]:
        """Raises ValueError or struct.error for a request that would end the guest's session."""
        opcode, folder, user = self._pick(list(Opcode)), self._pick((0, 0, 0, 1, 2)), self._pick(_NUMBERS)
        paths = (self._path(), self._path())
        # The top's ID goes with any path, so that no check of a file's identity shields the other guards.
        message = Request(
            serial, fuse.TOP, opcode, folder, user, user, *paths, self._arguments(opcode)
        ).encode()
        if self._chance.random() < 0.3:
            message = mutated(message, self._chance)
        request = Request.decode(message)
        try:
            answer = server.answer(self._pick(range(SLOTS)), request)
        except Exception as error:
            raise AssertionError(request) from error
        assert SECRET not in answer and 4 <= len(answer) <= MAX_READ + 4, request
        if request.opcode in (Opcode.OPEN, Opcode.CREATE) and not any(answer[:4]):
            self._handles = [*self._handles[-7:], fuse.OPEN_OUT.unpack(answer[-fuse.OPEN_OUT.size :])[0]]
        return request.opcode, answer


def _fill(folder: Path) -> None:
    (folder / "dir").mkdir(parents=True)
    (folder / "file").write_text("text")
    (folder / "up").symlink_to("..")
    (folder / "out").symlink_to("/host/secret")
    os.mkfifo(folder / "fifo")


def _all_below(folder: str):
    for entry in os.scandir(folder):
        if entry.path not in ("/proc", "/journal", "/used", "/host/open"):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _all_below(entry.path)


def _outside() -> dict:
    """Any change to a file shows in its ctime. The folder that holds the others changes with each round."""
    files = (one for one in _all_below("/") if one.path not in ("/host", "/host/single"))
    return {one.path: one.stat(follow_symlinks=False).st_ctime_ns for one in files}


def main(root: str, seed: int, count: int) -> None:
    for name in ("proc", "journal", "used"):
        Path(root, name).mkdir()
    subprocess.run(["mount", "--rbind", "/proc", f"{root}/proc"], check=True)
    os.chroot(root)
    os.chdir("/")
    _fill(Path("/host/closed"))
    Path("/host/secret").write_bytes(SECRET)
    Path("/host/single").write_text("text")
    fuzzer, succeeded = Fuzzer(seed), Counter()
    before, descriptors = _outside(), len(os.listdir("/proc/self/fd"))
    for first in range(1, count, _REQUESTS_A_ROUND):
        _fill(Path("/host/open"))
        with closing(FileServer(SHARES, Path("/journal"))) as server:
            for serial in range(first, first + _REQUESTS_A_ROUND):
                with suppress(ValueError, struct.error):
                    opcode, answer = fuzzer.send(server, serial)
                    succeeded.update([] if any(answer[:4]) else [Opcode(opcode).name])
        for path in ("/host/single", *(one.path for one in _all_below("/host/open"))):
            mode = os.lstat(path).st_mode
            assert not (stat.S_ISCHR(mode) or stat.S_ISBLK(mode)), path
            assert stat.S_ISDIR(mode) or not mode & (stat.S_ISUID | stat.S_ISGID), path
        assert _outside() == before and len(os.listdir("/proc/self/fd")) == descriptors
        os.rename("/host/open", f"/used/{first}")
    print(json.dumps(succeeded))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
