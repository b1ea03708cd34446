"""Brings layers into a store, sending only what it lacks."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aenv_cli.errors import CorruptData, LimitExceeded, Unsupported
from aenv_cli.overlaybd import BlobSource, FileSource
from aenv_cli.overlaybd.compaction import PlainExport
from aenv_cli.overlaybd.layer import unwrap
from aenv_cli.registry.block_hashes import hash_blob
from aenv_cli.registry.mover import LayerMover
from aenv_cli.registry.objects import ObjectStore, blob_key, table_name
from aenv_cli.registry.stores import layout
from aenv_cli.registry.stores.claims import Claims
from aenv_cli.registry.stores.layout import Blob
from aenv_cli.registry.transfer import PARALLEL_LAYERS, path_of, scratch_file, short


@dataclass(frozen=True)
class PushResult:
    layers_uploaded: int
    layers_skipped: int
    bytes_uploaded: int


class _StoredForm(NamedTuple):
    blob: Blob
    path: Path
    # The same bytes decompressed, if they can be had without decompressing.
    plain: BlobSource | None = None


def has_blob(store: ObjectStore, blob: Blob) -> bool:
    entry = store.stat(blob_key(blob.digest))
    return entry is not None and entry.size == blob.size


@contextmanager
def uploading(store: ObjectStore, layers: Sequence[str], mover: LayerMover) -> Iterator["Upload"]:
    """Put layers into a store, where they are safe from collection until the block ends."""
    if len(layers) > layout.MAX_SNAPSHOT_LAYERS:
        message = f"cannot push {len(layers)} layers: the limit is {layout.MAX_SNAPSHOT_LAYERS}"
        raise LimitExceeded(message, hint="`aenv gc` merges long chains")
    upload = Upload(store, mover)
    try:
        upload.send(list(dict.fromkeys(layers)))
        yield upload
    finally:
        upload.claims.release()


class Upload:
    def __init__(self, store: ObjectStore, mover: LayerMover) -> None:
        self.claims = Claims(store, "push")
        self.blobs: dict[str, Blob] = {}
        self._store = store
        self._mover = mover
        self._transfer = mover.transfer
        self._sent: list[int] = []

    @property
    def result(self) -> PushResult:
        return PushResult(len(self._sent), len(self.blobs) - len(self._sent), sum(self._sent))

    def send(self, layers: list[str]) -> None:
        for layer in layers:
            self._mover.require(layer)
        known = dict(zip(layers, self._transfer.map(self._known_blobs, layers), strict=True))
        usable = self.claims.take({blob.digest for blobs in known.values() for blob in blobs})

        def reuse(layer: str) -> None:
            for blob in known[layer]:
                if blob.digest in usable and has_blob(self._store, blob):
                    self._settle(layer, blob, "already there")
                    return

        self._transfer.map(reuse, layers)
        self._transfer.map(
            self._send_one, [layer for layer in layers if layer not in self.blobs], PARALLEL_LAYERS
        )

    def commit(self, key: str, root: layout.Root, *, replace: bool = True) -> bool:
        """Write a document that keeps its blobs alive."""
        self.claims.check()
        return layout.write(self._store, key, root, replace=replace)

    def _known_blobs(self, layer: str) -> list[Blob]:
        blobs = []
        if copy := self._mover.copy_at(layer, self._store.location):
            blobs.append(Blob.of(copy))
        with suppress(CorruptData):
            if hint := layout.read(self._store, layout.hint_key(layer), layout.Hint):
                if not blobs or blobs[0].digest != hint.blob.digest:
                    blobs.append(hint.blob)
                elif not blobs[0].hashes:
                    blobs = [hint.blob]
        return blobs

    def _send_one(self, layer: str) -> None:
        with ExitStack() as stack:
            form = self._stored_form(layer, stack)
            while not self.claims.take({form.blob.digest}):
                # A collection may delete that blob at any time. The same layer under another digest is
                # beyond its reach, and in a store nothing reads the parent's UUID.
                form = self._export(layer, stack, parent_uuid=str(uuid.uuid4()))
            blob, table = self._with_hashes(form)
            is_new = not has_blob(self._store, blob)
            if is_new:
                on_bytes = self._transfer.counter(short(layer), "uploading", blob.size)
                self._store.upload(blob_key(blob.digest), form.path, on_bytes)
                self._sent.append(blob.size)
        if table:
            self._store.put(blob_key(table_name(blob.digest)), table)
        layout.write(self._store, layout.hint_key(layer), layout.Hint(blob=blob))
        self._settle(layer, blob, "uploaded" if is_new else "already there")

    def _with_hashes(self, form: _StoredForm) -> tuple[Blob, bytes]:
        """Return the blob and its table. One that is damaged or in an unknown form gets no hashes."""
        try:
            with FileSource(form.path) as stored:
                hashes, table = hash_blob(stored, form.plain or unwrap(stored), self._transfer.check)
        except (CorruptData, Unsupported):
            return form.blob, b""
        return form.blob.model_copy(update={"hashes": hashes}), table

    def _stored_form(self, layer: str, stack: ExitStack) -> _StoredForm:
        if self._mover.is_local(layer):
            return self._export(layer, stack, parent_uuid="")
        copy, path = stack.enter_context(self._mover.fetched(layer))
        return _StoredForm(Blob(digest=copy.digest, size=copy.size), path)

    def _export(self, layer: str, stack: ExitStack, parent_uuid: str) -> _StoredForm:
        file = stack.enter_context(scratch_file(self._mover.layers.root))
        opened = stack.enter_context(self._mover.opened(layer))
        digest, size = self._mover.export(opened, file, short(layer), parent_uuid)
        return _StoredForm(Blob(digest=digest, size=size), path_of(file), PlainExport(opened, parent_uuid))

    def _settle(self, layer: str, blob: Blob, action: str) -> None:
        self.blobs[layer] = blob
        self._transfer.report(short(layer), action, blob.size, blob.size)
