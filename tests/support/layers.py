"""Small layers for tests."""

from pathlib import Path
from uuid import uuid4

from aenv_cli.overlaybd import LayerWriter


class MemorySource:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.size = len(data)

    def read_at(self, offset: int, length: int) -> bytes:
        return self.data[offset : offset + length]


def write_layer(folder: Path, size: int, ranges: dict[int, bytes]) -> Path:
    """Write `ID.lsmt`, as a layer store names it."""
    path = folder / f"{uuid4()}.lsmt"
    with LayerWriter(path, uuid=path.stem, parent_uuid=None, size=size) as writer:
        for offset, data in ranges.items():
            writer.add(offset, data)
    return path
