"""A local folder as the stream of a tar, which takes no room on the caller's disk."""

import io
import os
import tarfile
from collections.abc import Iterator
from os import PathLike

from aenv_cli.errors import InvalidInput

_CHUNK = 1 << 20
# In an image's layer, which is what the node takes the tar for, such a name deletes a file.
_WHITEOUT = ".wh."


def tar_of(folder: str | PathLike[str]) -> Iterator[bytes]:
    """Everything in it belongs to root, and keeps its mode and time. Sockets are left out."""
    if not os.path.isdir(folder):
        raise InvalidInput(f"{os.fspath(folder)} is not a folder", hint="check the path")
    return _entries(os.path.realpath(folder))


def _entries(folder: str) -> Iterator[bytes]:
    # It only describes the entries, and remembers which of them are hard links.
    describer, pending = tarfile.TarFile(fileobj=io.BytesIO(), mode="w"), ["."]
    while pending:
        path = os.path.join(folder, name := pending.pop())
        if os.path.basename(name).startswith(_WHITEOUT):
            raise InvalidInput(f"cannot copy {path}: its name begins with {_WHITEOUT}", hint="rename it")
        try:
            if entry := describer.gettarinfo(path, name):
                entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
                yield entry.tobuf()
                if entry.isdir():
                    pending += [os.path.join(name, one) for one in sorted(os.listdir(path), reverse=True)]
                elif entry.size:
                    yield from _content(path, entry.size)
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error.strerror}", hint="check the folder") from None
    yield bytes(2 * tarfile.BLOCKSIZE)


def _content(path: str, size: int) -> Iterator[bytes]:
    left = size
    with open(path, "rb") as file:
        while left and (data := file.read(min(left, _CHUNK))):
            left -= len(data)
            yield data
        if left or file.read(1):
            raise InvalidInput(f"{path} changed while it was read", hint="try again")
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)
