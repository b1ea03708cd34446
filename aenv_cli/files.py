"""File habits that every process of aenv shares."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_cli.errors import InvalidInput

_SOCKET_PATH_LIMIT = 100


def read_text(path: Path) -> str:
    """Read a file that a person wrote, whatever byte order mark and line ends the editor gave it."""
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}", hint="check the path") from None


def decode_text(data: bytes, name: str) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name}: line {line} is not UTF-8", hint="save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_small(path: str, data: bytes, flags: int = 0) -> None:
    """In three system calls, where `open` makes eight. In a thread, each also waits for the interpreter."""
    fd = os.open(path, os.O_WRONLY | flags, 0o600)
    try:
        while data:
            data = data[os.write(fd, data) :]
    finally:
        os.close(fd)


def read_small(path: str, limit: int = 4096) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, limit)
    finally:
        os.close(fd)


def bytes_on_disk(path: Path) -> int:
    try:
        if not path.is_dir():
            return path.stat().st_blocks * 512
        return sum(map(bytes_on_disk, path.iterdir()))
    except FileNotFoundError:
        return 0


def sync_path(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_atomically(path: Path, data: bytes, *, mode: int = 0o600) -> None:
    """Replace `path` so that a crash or a power cut leaves the old content or the new."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_path(path.parent)


@contextmanager
def socket_address(path: Path | str) -> Iterator[str]:
    """Yield a name for a unix socket that fits in `sun_path`, however deep its folder is."""
    if len(os.fsencode(path)) <= _SOCKET_PATH_LIMIT:
        yield str(path)
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)
