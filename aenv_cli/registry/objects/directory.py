"""A store in a folder, which hosts may share over NFS or the like."""

import errno
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from aenv_cli.errors import NoSpace, NotFound, RemoteError
from aenv_cli.files import sync_path
from aenv_cli.registry.objects import Entry, within_limit
from aenv_cli.registry.retry import Refused

_CHUNK_BYTES = 2**20
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EMFILE, errno.ENFILE)


def read_chunks(fd: int, start: int, end: int) -> Iterator[bytes]:
    while start < end and (chunk := os.pread(fd, min(end - start, _CHUNK_BYTES), start)):
        start += len(chunk)
        yield chunk


class DirectoryStore:
    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location.removeprefix("file://"))

    def stream(self, key: str, start: int, end: int) -> Generator[bytes, None, None]:
        with self._errors("read"):
            try:
                fd = os.open(self._root / key, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                hint = "check that the store is mounted, or push the snapshot again"
                raise NotFound(f"{self.location} lacks {key}", hint=hint) from None
            try:
                yield from read_chunks(fd, start, end)
            finally:
                os.close(fd)

    def get(self, key: str, limit: int) -> bytes | None:
        try:
            return within_limit(self, key, b"".join(self.stream(key, 0, limit + 1)), limit)
        except NotFound:
            return None

    def stat(self, key: str) -> Entry | None:
        with self._errors("read"), suppress(FileNotFoundError):
            status = (self._root / key).stat()
            return Entry(key, status.st_size, status.st_mtime)
        return None

    def put(self, key: str, data: bytes, *, replace: bool = True) -> bool:
        with self._errors("write to"):
            try:
                with self._writing(key, replace=replace) as file:
                    file.write(data)
            except FileExistsError:
                if replace or not self.stat(key):
                    raise
                return False
        return True

    def upload(self, key: str, path: Path, on_bytes: Callable[[int], None]) -> None:
        with path.open("rb") as source, self._errors("write to"), self._writing(key, replace=True) as file:
            while chunk := source.read(_CHUNK_BYTES):
                file.write(chunk)
                on_bytes(len(chunk))

    def entries(self, prefix: str) -> list[Entry]:
        folder, _, start = prefix.rpartition("/")
        names = []
        with self._errors("list"), suppress(FileNotFoundError), os.scandir(self._root / folder) as listing:
            names = [item.name for item in listing if item.name.startswith(start) and not item.is_dir()]
        return [entry for name in names if (entry := self.stat(f"{folder}/{name}"))]

    def delete(self, key: str) -> None:
        with self._errors("delete from"), suppress(FileNotFoundError):
            (self._root / key).unlink()
            sync_path((self._root / key).parent)

    @contextmanager
    def _writing(self, key: str, *, replace: bool) -> Iterator[BinaryIO]:
        path = self._root / key
        self._make_folder(path.parent)
        partial = path.with_name(f".{os.urandom(16).hex()}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            (os.replace if replace else os.link)(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync_path(path.parent)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._make_folder(folder.parent)
            # Snapshots hold a guest's memory. To share a store between users, make its folder first.
            folder.mkdir(0o700 if folder == self._root else 0o777, exist_ok=True)
            sync_path(folder.parent)

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = "a file is in a folder's place" if error.errno == errno.EEXIST else error.strerror
            message = f"cannot {verb} {self.location}: {cause}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoSpace(message, hint="free some space there") from error
            kind = RemoteError if error.errno in _PASSING_ERRORS else Refused
            raise kind(message, hint="check that the folder is mounted, and its permissions") from error
