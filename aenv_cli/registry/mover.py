"""Moves layers between the layer folder and their remote form, which is compacted and compressed."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from aenv_cli.errors import CorruptData, NotFound, RemoteError
from aenv_cli.files import sync_path
from aenv_cli.overlaybd import FileSource, Layer, export_layer
from aenv_cli.overlaybd.source import file_errors, read_exactly, write_all
from aenv_cli.overlaybd.writer import open_private
from aenv_cli.registry.layers import Lease, RemoteBlob, location_for
from aenv_cli.registry.progress import Progress, no_progress
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.retry import REQUEST_PATIENCE_SECONDS, TRANSFER_PATIENCE_SECONDS
from aenv_cli.registry.transfer import CHUNK_BYTES, Transfer, path_of, scratch_file, short, verify_digest

_ZEROS = bytes(CHUNK_BYTES)


def download_layer(layer: str, lease: Lease, *, remotes: Remotes, progress: Progress = no_progress) -> None:
    """Give a layer a local file, uncompressed and durable, from the first of its copies that works."""
    with Transfer(progress) as transfer:
        LayerMover(lease, remotes, transfer).make_local(layer)


class _CountedFile:
    def __init__(self, file: BinaryIO, on_bytes: Callable[[int], None]) -> None:
        self._file = file
        self._on_bytes = on_bytes

    def write(self, data: bytes) -> None:
        self._on_bytes(self._file.write(data))


class LayerMover:
    def __init__(self, lease: Lease, remotes: Remotes, transfer: Transfer, project: str = "") -> None:
        self.project = project
        self.lease = lease
        self.layers = lease.layers
        self.remotes = remotes
        self.transfer = transfer

    def is_local(self, layer: str) -> bool:
        return self.lease.hold(layer) and self.layers.is_local(layer)

    def require(self, layer: str) -> None:
        if not self.lease.hold(layer):
            raise NotFound(
                f"layer {layer} is missing from this host", hint="pull its image or snapshot again"
            )

    def copy_at(self, layer: str, url: str) -> RemoteBlob | None:
        location = location_for(self.project, url)
        return next((copy for copy in self.layers.copies(layer) if copy.location == location), None)

    def make_local(self, layer: str) -> None:
        if not self.is_local(layer):
            with self.fetched(layer) as (_, path):
                self.install(layer, path, layer)

    @contextmanager
    def fetched(self, layer: str) -> Iterator[tuple[RemoteBlob, Path]]:
        """Download a verified copy of a layer, as it is stored, for the length of the block."""
        self.require(layer)
        copies = self.layers.copies(layer)
        for copy in copies:
            is_last = copy is copies[-1]
            with scratch_file(self.layers.root) as file:
                try:
                    self._download(layer, copy, file, is_last=is_last)
                except (RemoteError, NotFound, CorruptData):
                    if is_last:
                        raise
                    continue
                yield copy, path_of(file)
                return
        raise NotFound(f"layer {layer} has no remote copy", hint="pull its image or snapshot again")

    @contextmanager
    def opened(self, layer: str) -> Iterator[Layer]:
        """Open a layer for reading all of it. One that is only remote stays so."""
        with ExitStack() as stack:
            try:
                source = FileSource(self.layers.path(layer))
            except NotFound:
                source = FileSource(stack.enter_context(self.fetched(layer))[1])
            yield Layer(stack.enter_context(source), name=layer)

    def export(self, layer: Layer, file: BinaryIO, subject: str, parent_uuid: str) -> tuple[str, int]:
        """Write a layer's remote form, and return its digest and size."""
        counted = _CountedFile(file, self.transfer.counter(subject, "compressing"))
        with file_errors(f"compress layer {subject}"):
            exported = export_layer(layer, counted, parent_uuid=parent_uuid)
            file.flush()
        return exported

    def install(self, layer: str, stored: Path, name: str) -> None:
        """Unpack a layer's stored form, which users know as `name`, into its local file."""
        with FileSource(stored) as source, self.partial_path() as partial:
            plain = Layer(source, name=name).source
            on_bytes = self.transfer.counter(short(name), "unpacking", plain.size)
            with file_errors(f"save layer {layer}"), open(partial, "xb", 0, opener=open_private) as file:
                for offset in range(0, plain.size, CHUNK_BYTES):
                    chunk = read_exactly(plain, offset, min(CHUNK_BYTES, plain.size - offset))
                    # The last chunk holds the trailer, so the file never ends in a hole.
                    if chunk != _ZEROS:
                        write_all(file.fileno(), offset, chunk)
                    on_bytes(len(chunk))
                os.fsync(file.fileno())
                partial.replace(self.layers.path(layer))
                sync_path(self.layers.root)
        self.transfer.report(short(name), "downloaded", plain.size, plain.size)

    @contextmanager
    def partial_path(self) -> Iterator[Path]:
        path = self.layers.root / f".{os.urandom(16).hex()}.partial"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _download(self, layer: str, copy: RemoteBlob, file: BinaryIO, *, is_last: bool) -> None:
        patience = TRANSFER_PATIENCE_SECONDS if is_last else REQUEST_PATIENCE_SECONDS
        stream = self.remotes.stream(copy.location)
        on_bytes = self.transfer.counter(short(layer), "downloading", copy.size)
        found = self.transfer.download(stream, copy.digest, copy.size, file, on_bytes, patience=patience)
        verify_digest(found, copy.digest, copy.location)
