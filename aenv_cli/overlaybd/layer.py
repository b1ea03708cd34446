"""A sealed layer, however it is wrapped."""

import re
import tarfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from aenv_cli.errors import CorruptData, Incompatible, LimitExceeded, Unsupported
from aenv_cli.overlaybd import lsmt, zfile
from aenv_cli.overlaybd.source import BlobSource, FileSource, Window, read_exactly

_MAX_TAR_HEADERS = 4
_MAX_PAX_BYTES = 65536


class Layer:
    """An immutable layer. `uuid` and `parent_uuid` are empty where the file has none.

    Where the source has a `read_into(offset, view)`, data is read through that, without a copy.
    `unwrapped` says that the source is a plain LSMT file, which spares a look at its start.
    """

    def __init__(self, source: BlobSource, *, name: str = "", unwrapped: bool = False) -> None:
        try:
            self.source = source if unwrapped else unwrap(source)
            header, self.index = lsmt.read_ending(self.source)
        except (CorruptData, Incompatible, LimitExceeded, Unsupported) as error:
            subject = f"layer {name}" if name else "the layer"
            raise type(error)(f"cannot read {subject}: {error.message}", hint=error.hint) from error
        self.uuid = header.uuid
        self.parent_uuid = header.parent_uuid
        self.virtual_size = header.virtual_size
        # Fills a view from a position that the index names.
        self.read_data: Callable[[int, memoryview], None]
        self.read_data = getattr(self.source, "read_into", None) or _copier(self.source)
        # The local file that holds the data as it is, if there is one.
        self.fd = self.source.fileno() if isinstance(self.source, FileSource) else None
        self._owned = ExitStack()

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open a local file, which is closed by `close` or with the layer's last reference."""
        with ExitStack() as stack:
            layer = cls(stack.enter_context(FileSource(path)), name=str(path))
            layer._owned = stack.pop_all()
        weakref.finalize(layer, layer._owned.close)
        return layer

    @property
    def data_bytes(self) -> int:
        """How much of the disk this layer holds data for."""
        return int(self.index.without_zeros().lengths.sum())

    def close(self) -> None:
        """Close the file that `open` opened. A source that was passed in stays its owner's."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _copier(source: BlobSource) -> Callable[[int, memoryview], None]:
    def read_into(position: int, view: memoryview) -> None:
        view[:] = read_exactly(source, position, len(view))

    return read_into


def ending_bytes(size: int) -> int:
    """Guess how much of a stored layer's end holds its jump table and its index."""
    return min(size, (32 << 10) + size // 2048)


def unwrap(source: BlobSource) -> BlobSource:
    """Return the plain LSMT file inside a tar, a ZFile or both."""
    source = untar(source)
    return zfile.ZFile(source) if is_compressed(source) else source


def is_compressed(source: BlobSource) -> bool:
    return zfile.ends_with_trailer(source) or read_exactly(source, 0, len(zfile.MAGIC)) == zfile.MAGIC


def untar(source: BlobSource) -> BlobSource:
    """Return the first file of a tar, or the source itself if it is no tar."""
    if zfile.ends_with_trailer(source) or read_exactly(source, 0, tarfile.BLOCKSIZE)[257:262] != b"ustar":
        return source
    offset, pax_size = 0, None
    for _ in range(_MAX_TAR_HEADERS):
        try:
            member = tarfile.TarInfo.frombuf(read_exactly(source, offset, tarfile.BLOCKSIZE), "latin-1", "")
        except tarfile.HeaderError as error:
            raise CorruptData(f"its tar header is invalid: {error}") from error
        offset += tarfile.BLOCKSIZE
        if member.isreg():
            size = member.size if pax_size is None else pax_size
            if not 0 <= size <= source.size - offset:
                raise CorruptData("it is truncated")
            return Window(source, offset, size)
        if not 0 <= member.size <= _MAX_PAX_BYTES:
            break
        if found := re.search(rb"(?m)^\d+ size=(\d{1,20})$", read_exactly(source, offset, member.size)):
            pax_size = int(found[1])
        offset += member.size + -member.size % tarfile.BLOCKSIZE
    raise CorruptData("it is a tar that does not start with an OverlayBD layer")
