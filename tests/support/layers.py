"""Small layers for tests."""

import io
import tarfile
from pathlib import Path
from uuid import uuid4

from aenv_cli.overlaybd import Layer, LayerWriter, export_layer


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


def in_tar(blob: bytes) -> bytes:
    """Wrap a layer as upstream's tools do for a registry, with a pax header."""
    member = tarfile.TarInfo("overlaybd.commit")
    member.size, member.pax_headers = len(blob), {"size": str(len(blob))}
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as tar:
        tar.addfile(member, io.BytesIO(blob))
    return archive.getvalue()


def exported(path: Path, **options) -> bytes:
    with Layer.open(path) as layer:
        export_layer(layer, blob := io.BytesIO(), **options)
    return blob.getvalue()
