"""The log from which a writable layer's index is rebuilt after its process died."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from aenv_cli.errors import Incompatible
from aenv_cli.overlaybd.extents import Extent
from aenv_cli.overlaybd.index import Index
from aenv_cli.overlaybd.source import write_all
from aenv_cli.overlaybd.writer import open_private

_MAGIC, _VERSION = b"aenvlog", b"1"
_RECORD = struct.Struct("<qqq")


def journal_path(layer_path: Path) -> Path:
    return layer_path.with_name(f"{layer_path.name}.log")


def replay(path: Path) -> Iterator[Extent]:
    """Yield the whole records of a log, oldest first."""
    content = path.read_bytes() if path.exists() else b""
    if not content.startswith(_MAGIC):
        return
    if content[len(_MAGIC) : len(_MAGIC) + 1] > _VERSION:
        raise Incompatible(f"cannot read {path}: a newer aenv wrote it", hint="upgrade aenv")
    records = content[len(_MAGIC + _VERSION) :]
    yield from _RECORD.iter_unpack(records[: len(records) - len(records) % _RECORD.size])


class Journal:
    """The file appears with the first flush: many layers end before they need one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: io.FileIO | None = None
        self._pending = bytearray()
        self._end = 0

    @property
    def pending_bytes(self) -> int:
        return len(self._pending)

    def append(self, start: int, end: int, position: int) -> None:
        self._pending += _RECORD.pack(start, end, position)

    def needs_rewrite(self, extents: int) -> bool:
        """Tell whether there is no file yet, or one that is mostly of superseded records."""
        return self._file is None or self._end > _RECORD.size * (2 * extents + 65536)

    def flush(self) -> None:
        assert self._file is not None
        write_all(self._file.fileno(), self._end, self._pending)
        self._end += len(self._pending)
        self._pending = bytearray()

    def rewrite(self, index: Index) -> None:
        records = np.column_stack([index.starts, index.ends, index.positions]).astype("<i8")
        content = _MAGIC + _VERSION + records.tobytes()
        partial = self._path.with_name(f".{self._path.name}.partial")
        file = io.FileIO(partial, "w", opener=open_private)
        try:
            write_all(file.fileno(), 0, content)
            partial.replace(self._path)
        except OSError:
            file.close()
            partial.unlink()
            raise
        self.close()
        self._file, self._end, self._pending = file, len(content), bytearray()

    def close(self) -> None:
        if self._file:
            self._file.close()

    def remove(self) -> None:
        self.close()
        self._path.unlink(missing_ok=True)
