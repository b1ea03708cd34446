"""A local layer's checksum. As an extended attribute it goes wherever the file goes, and ends with it."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_ATTRIBUTE = "user.aenv.crc32"
_CHUNK = 256 << 10


def _recorded(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ATTRIBUTE)
    except OSError:  # It has none, or the file system has no attributes.
        return None


def _computed(path: Path, on_progress: Callable[[], None] = lambda: None) -> bytes:
    crc, buffer = 0, memoryview(bytearray(_CHUNK))
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(buffer):
            crc = zlib.crc32(buffer[:size], crc)
            on_progress()
    return b"%08x" % crc


def record_checksum(path: Path) -> None:
    """Do so once, while the layer is new. A layer is whole without one, so a failure is no error."""
    if _recorded(path) is None:
        with suppress(OSError):
            # An empty one is ignored, and tells before any reading whether the file system takes it.
            os.setxattr(path, _ATTRIBUTE, b"")
            os.setxattr(path, _ATTRIBUTE, _computed(path))


def has_changed(path: Path, on_progress: Callable[[], None]) -> bool:
    """Whether a layer differs from its checksum. One that has none has not."""
    return bool(recorded := _recorded(path)) and recorded != _computed(path, on_progress)
