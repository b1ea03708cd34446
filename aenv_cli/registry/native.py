"""Images whose layers are OverlayBD already, and so can be read where they lie."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from aenv_cli.errors import CorruptData, MissingDependency, NotFound, Unsupported
from aenv_cli.overlaybd import BlobSource, Chain, FileSource, Layer
from aenv_cli.overlaybd.layer import ending_bytes, is_compressed, untar
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.overlaybd.zfile import ZFile
from aenv_cli.registry import oci
from aenv_cli.registry.access import Access
from aenv_cli.registry.environment import environment
from aenv_cli.registry.layers import RemoteBlob, location_for
from aenv_cli.registry.manifest import LayerChain
from aenv_cli.registry.mover import LayerMover
from aenv_cli.registry.reference import registry_host
from aenv_cli.registry.remote import RangeReader
from aenv_cli.registry.retry import TRANSFER_PATIENCE_SECONDS, retrying
from aenv_cli.registry.sources import ImageSource
from aenv_cli.registry.transfer import PARALLEL_LAYERS, path_of, scratch_file, short

T = TypeVar("T")

ANNOTATION = "containerd.io/snapshot/overlaybd/"
BASE_VARIABLE = "AENV_OVERLAYBD_BASE"
_USE_PLAIN = "pull the plain image that it was made from"

# The file system in upstream's base layer, and where ext4 keeps its marks.
_BASE_FILE_SYSTEM = uuid.UUID("3d8b79fe-5d5f-40ce-a25b-45f392bdf32b").bytes
_SUPERBLOCK, _FIRST_BACKUP = 1024, 128 * 2**20
_MAGIC, _MAGIC_FIELD, _UUID_FIELD = b"\x53\xef", slice(56, 58), slice(104, 120)


def is_native(source: ImageSource) -> bool:
    marked = [_is_overlaybd(layer) for layer in _disk_layers(source)]
    if any(marked) and not all(marked):
        raise Unsupported(f"{source.name} mixes OverlayBD layers with plain ones", hint=_USE_PLAIN)
    return any(marked)


class _KeptEnding:
    """A remote layer whose end, which opening it reads piece by piece, comes in one request."""

    def __init__(self, reader: RangeReader) -> None:
        self.size = reader.size
        self._reader = reader
        self._start = self.size - ending_bytes(self.size)
        self._ending = b""

    def read_at(self, offset: int, length: int) -> bytes:
        if offset < self._start:
            return self._reader.read_at(offset, length)
        self._ending = self._ending or self._reader.read_at(self._start, self.size - self._start)
        return self._ending[offset - self._start :][:length]


class NativeImage:
    def __init__(self, source: ImageSource, mover: LayerMover, access: Access) -> None:
        self._source = source
        self._mover = mover
        self._access = access
        self._transfer = mover.transfer
        self._readers: dict[str, _KeptEnding] = {}
        self._location = source.repository.location if source.repository else ""

    def pull(self, *, eager: bool) -> LayerChain:
        blobs = _disk_layers(self._source)
        for blob in blobs:
            _check_supported(self._source.name, blob)
        if self._location:
            with file_errors(f"record the login for {self._source.name}"):
                self._mover.remotes.remember(self._location, self._access)
        distinct = {blob.digest: blob for blob in blobs}.values()
        remote = self._transfer.map(self._record, distinct)
        needed = [blob for blob, is_remote in zip(distinct, remote, strict=True) if eager or not is_remote]
        self._transfer.map(self._download, needed, PARALLEL_LAYERS)

        (bottom_size, is_complete), (top_size, _) = self._transfer.map(self._inspect, (blobs[0], blobs[-1]))
        base = [] if is_complete else [self._import_base()]
        if not (size := top_size or bottom_size):
            raise Unsupported(f"{self._source.name} does not state the size of its disk", hint=_USE_PLAIN)
        return LayerChain(size=size, layers=(*base, *map(self._id, blobs)))

    def _id(self, blob: oci.Descriptor) -> str:
        # The UUID inside a foreign layer may be empty or repeated, so its digest names it. A ranged read
        # cannot check that digest, so one registry's bytes must never stand in for another's.
        return _layer_id(location_for(self._access.project, registry_host(self._location)), blob.digest)

    def _copy(self, blob: oci.Descriptor) -> RemoteBlob:
        location = location_for(self._access.project, self._location)
        return RemoteBlob(location=location, digest=blob.digest, size=blob.size)

    def _patiently(self, blob: oci.Descriptor, look: Callable[[BlobSource], T]) -> T:
        reader = self._readers.setdefault(
            blob.digest, _KeptEnding(RangeReader(self._copy(blob), self._source.stream))
        )
        return retrying(lambda: look(reader), TRANSFER_PATIENCE_SECONDS, self._transfer.sleep)

    def _record(self, blob: oci.Descriptor) -> bool:
        """Record a layer's copy in the registry, if it can be read and verified there block by block."""
        is_local, repository = self._mover.is_local(self._id(blob)), self._source.repository
        if repository is None:
            return False
        try:
            verifiable = self._patiently(blob, lambda reader: _has_checksums(untar(reader)))
        except CorruptData:
            return False  # The whole download tells a bad layer from a bad reply.
        if not (verifiable and repository.honours_ranges):
            return False
        with file_errors(f"record the layers of {self._source.name}"):
            self._mover.layers.add_copy(self._id(blob), self._copy(blob))
        self._transfer.report(short(blob.digest), "already here" if is_local else "on demand")
        return True

    def _download(self, blob: oci.Descriptor) -> None:
        if not self._mover.is_local(self._id(blob)):
            with scratch_file(self._mover.layers.root) as file:
                self._source.download(blob, file, self._transfer)
                self._mover.install(self._id(blob), path_of(file), blob.digest)

    def _inspect(self, blob: oci.Descriptor) -> tuple[int, bool]:
        """Return the size of a layer's disk, and whether the layer needs nothing below it."""

        def look(stored: BlobSource) -> tuple[int, bool]:
            layer = Layer(stored, name=blob.digest)
            disk = Chain([layer], _FIRST_BACKUP + 1024)
            primary = disk.read_at(_SUPERBLOCK, 1024)
            if primary[_UUID_FIELD] != _BASE_FILE_SYSTEM:
                return layer.virtual_size, primary[_MAGIC_FIELD] == _MAGIC
            # Layers above the base rewrite its superblock, but only the base has the backups.
            return layer.virtual_size, disk.read_at(_FIRST_BACKUP, 1024)[_MAGIC_FIELD] == _MAGIC

        with suppress(NotFound), FileSource(self._mover.layers.path(self._id(blob))) as stored:
            return look(stored)
        return self._patiently(blob, look)

    def _import_base(self) -> str:
        path = environment(self._access).get(BASE_VARIABLE)
        if not path or not os.path.isfile(path):
            cause = "it holds no ext4 file system of its own, so it needs OverlayBD's base layer"
            hint = f"set {BASE_VARIABLE} to the absolute path of that project's file ext4_64"
            raise MissingDependency(f"cannot pull {self._source.name}: {cause}", hint=hint)
        with file_errors(f"read {path}"), open(path, "rb") as file:
            digest = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
        if not self._mover.is_local(layer := _layer_id("", digest)):
            self._mover.install(layer, Path(path), path)
        return layer


def _has_checksums(stored: BlobSource) -> bool:
    """Only compressed layers can have one for each block."""
    return is_compressed(stored) and ZFile(stored).has_checksums


def _layer_id(host: str, digest: str) -> str:
    return str(uuid.UUID(bytes=hashlib.sha256(f"{host} {digest}".encode()).digest()[:16], version=5))


def _disk_layers(source: ImageSource) -> list[oci.Descriptor]:
    """Leave out the layer in which upstream keeps a prefetch trace."""
    return [
        blob for blob in source.layers if blob.annotations.get(f"{ANNOTATION}acceleration-layer") != "yes"
    ]


def _is_overlaybd(blob: oci.Descriptor) -> bool:
    return "overlaybd" in blob.mediaType or any(key.startswith(ANNOTATION) for key in blob.annotations)


def _check_supported(name: str, blob: oci.Descriptor) -> None:
    notes = {key.removeprefix(ANNOTATION): value for key, value in blob.annotations.items()}
    if "turbo" in notes.get("version", "") or any(
        key.startswith(("turbo-oci/", "fastoci/")) for key in notes
    ):
        raise Unsupported(f"{name} is a TurboOCI image, which holds only an index", hint=_USE_PLAIN)
    if notes.get("blob-fs-type", "ext4") not in ("", "ext4"):
        raise Unsupported(f"{name} holds a file system other than ext4", hint=_USE_PLAIN)
