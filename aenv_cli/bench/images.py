"""Images of any size, for measuring and testing what depends on it."""

import gzip
import hashlib
import io
import json
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aenv_cli.architectures import HOST
from aenv_cli.registry import oci

_FILE_BYTES = 8 << 20
_TAG = "org.opencontainers.image.ref.name"


@dataclass(frozen=True)
class Blob:
    media_type: str
    digest: str
    size: int
    diff_id: str

    @property
    def descriptor(self) -> dict[str, object]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}


def filler(seed: int, number: int, size: int = _FILE_BYTES) -> bytes:
    """Return a file of three random bits a byte, which compresses about as a Debian system does."""
    words = np.random.SFC64([seed, number]).random_raw(-(-size // 8))
    return (words.view(np.uint8)[:size] & 7 | ord("0")).tobytes()


def filler_files(seed: int, size: int) -> list[tuple[str, int]]:
    """Return the path and the size of each file of a filler layer, in the order of their numbers."""
    starts = range(0, size, _FILE_BYTES)
    return [(f"filler/{seed}-{at // _FILE_BYTES:04}", min(_FILE_BYTES, size - at)) for at in starts]


class Layout:
    """An OCI image layout, whose images may share layers."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._partial = folder / "partial"
        self._tagged: list[dict[str, object]] = []
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def add_tar(self, tar: Path, *, compressed: bool = False) -> Blob:
        if not compressed:
            shutil.copyfile(tar, self._partial)
            return self._keep(oci.PLAIN_LAYER)
        with open(tar, "rb") as plain, gzip.open(self._partial, "wb", compresslevel=1) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)
        return self._keep(f"{oci.PLAIN_LAYER}+gzip", _digest(tar))

    def add_filler(self, seed: int, size: int) -> Blob:
        with tarfile.open(self._partial, "w", copybufsize=_FILE_BYTES) as tar:  # type: ignore[call-overload]
            for number, (name, length) in enumerate(filler_files(seed, size)):
                entry = tarfile.TarInfo(name)
                entry.size = length
                tar.addfile(entry, io.BytesIO(filler(seed, number, length)))
        return self._keep(oci.PLAIN_LAYER)

    def image(self, tag: str, layers: Sequence[Blob]) -> str:
        """Return the image as a source for `aenv pull`."""
        rootfs = {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]}
        config = self._add_json(oci.IMAGE_CONFIG, architecture=HOST, os="linux", rootfs=rootfs)
        descriptors = [layer.descriptor for layer in layers]
        manifest = self._add_json(
            oci.IMAGE_MANIFEST,
            schemaVersion=2,
            mediaType=oci.IMAGE_MANIFEST,
            config=config,
            layers=descriptors,
        )
        self._tagged.append(manifest | {"annotations": {_TAG: tag}})
        (self.folder / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": self._tagged}))
        return f"oci:{self.folder}:{tag}"

    def _add_json(self, media_type: str, **document: object) -> dict[str, object]:
        self._partial.write_text(json.dumps(document))
        return self._keep(media_type).descriptor

    def _keep(self, media_type: str, diff_id: str = "") -> Blob:
        digest, size = _digest(self._partial), self._partial.stat().st_size
        self._partial.replace(self.folder / "blobs" / digest.replace(":", "/"))
        return Blob(media_type, digest, size, diff_id or digest)


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
