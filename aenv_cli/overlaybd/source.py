"""Where a layer's bytes come from, and the file calls that the writers share."""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol, Self

from aenv_cli.errors import AenvError, CorruptData, NoSpace, NotFound

Bytes = bytes | bytearray | memoryview


class BlobSource(Protocol):
    @property
    def size(self) -> int: ...

    def read_at(self, offset: int, length: int) -> bytes: ...


class FileSource:
    """A local file. Threads may share it, and it stays readable after it is deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with file_errors(f"open {path}"):
            self._file = io.FileIO(path)
        self.size = os.fstat(self._file.fileno()).st_size

    def fileno(self) -> int:
        return self._file.fileno()

    def read_at(self, offset: int, length: int) -> bytes:
        return os.pread(self._file.fileno(), length, offset)

    def read_into(self, offset: int, view: memoryview) -> None:
        if os.preadv(self._file.fileno(), (view,), offset) != len(view):
            raise CorruptData(f"cannot read {self.path}: the file is truncated")

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Window:
    """A part of another source."""

    def __init__(self, source: BlobSource, start: int, size: int) -> None:
        self._source = source
        self.start = start
        self.size = size

    def read_at(self, offset: int, length: int) -> bytes:
        return self._source.read_at(self.start + offset, min(length, self.size - offset))


def read_exactly(source: BlobSource, offset: int, length: int) -> bytes:
    if offset < 0 or offset + length > source.size:
        raise CorruptData("it is truncated")
    data = source.read_at(offset, length) if length else b""
    if len(data) != length:
        raise CorruptData(f"{length} bytes were expected at offset {offset}, and {len(data)} came")
    return data


def write_all(fd: int, offset: int, data: Bytes) -> None:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], offset + written)


def file_error(action: str, error: OSError) -> AenvError:
    message = f"cannot {action}: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return NoSpace(message, hint="free some disk space; `aenv df` shows what takes it")
    return NotFound(message) if error.errno == errno.ENOENT else AenvError(message)


@contextmanager
def file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(action, error) from error
