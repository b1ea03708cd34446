"""Publishes a snapshot's disk as an OverlayBD image, in the form that containerd's snapshotter reads."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC

from aenv_cli.errors import Conflict, CorruptData, InvalidInput, NotFound
from aenv_cli.overlaybd import Layer, compact
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.registry import oci
from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import Lease, RemoteBlob
from aenv_cli.registry.manifest import Manifest
from aenv_cli.registry.mover import LayerMover
from aenv_cli.registry.native import ANNOTATION
from aenv_cli.registry.objects.directory import read_chunks
from aenv_cli.registry.progress import Progress, no_progress
from aenv_cli.registry.reference import ImageRef, parse_source
from aenv_cli.registry.remote import RangeReader, Remotes
from aenv_cli.registry.repository import Repository
from aenv_cli.registry.retry import TRANSFER_PATIENCE_SECONDS, retrying
from aenv_cli.registry.stores import PushResult
from aenv_cli.registry.transfer import PARALLEL_LAYERS, Transfer, scratch_file, short

# Upstream stacks no more.
MAX_PUBLISHED_LAYERS = 255
# A broken upload starts over, so its patience grows by the time that it takes at this rate.
_SLOW_BYTES_PER_SECOND = 2**20


@dataclass(frozen=True)
class _Part:
    """One layer of the image, which stands for one or more of ours."""

    layers: tuple[str, ...]
    uuid: str
    parent_uuid: str
    # A blob in the repository that serves as it is.
    copy: RemoteBlob | None = None


def push_image(
    manifest: Manifest,
    reference: str,
    lease: Lease,
    access: Access,
    *,
    remotes: Remotes,
    progress: Progress = no_progress,
) -> PushResult:
    """Push the root disk and the configuration. Memory and further drives stay behind."""
    target = parse_source(reference, access)
    if not isinstance(target, ImageRef) or target.digest:
        hint = "push to HOST/REPOSITORY:TAG, s3://BUCKET/PREFIX/NAME or file:///DIR/NAME"
        raise InvalidInput(f"cannot push to {reference!r}", hint=hint)
    if not manifest.disk_synced:
        message = f"cannot push snapshot {manifest.id} as an image: its disk lacks writes that were in memory"
        raise Conflict(message, hint="push one that `aenv snapshot` took")
    with (
        closing(Repository(target.host, target.repository, access, push=True)) as repository,
        Transfer(progress) as transfer,
    ):
        publisher = _Publisher(repository, LayerMover(lease, remotes, transfer, access.project))
        parts = publisher.plan(manifest.disk.layers)
        blobs = transfer.map(publisher.send, parts, PARALLEL_LAYERS)
        publisher.commit(target.tag, manifest, blobs)
    # Others may have the same layers, and must never read them from a project's server.
    if not access.project:
        with file_errors(f"record the layers of {target}"):
            remotes.remember(repository.location, access)
            for part, blob in zip(parts, blobs, strict=True):
                if len(part.layers) == 1:
                    lease.layers.add_copy(part.layers[0], blob)
    return PushResult(len(publisher.sent), len(parts) - len(publisher.sent), sum(publisher.sent))


class _Publisher:
    def __init__(self, repository: Repository, mover: LayerMover) -> None:
        self.sent: list[int] = []
        self._repository = repository
        self._mover = mover
        self._transfer = mover.transfer

    def plan(self, layers: tuple[str, ...]) -> list[_Part]:
        """Give each layer the UUID of the one below as its parent's, which upstream checks."""
        for layer in layers:
            self._mover.require(layer)
        # A wrong address or login shows now, before any layer is compressed.
        self._repository.has_blob(oci.digest_of(b""))
        # The top is merged rather than the bottom, which other images share.
        last = MAX_PUBLISHED_LAYERS - 1
        runs = [(layer,) for layer in layers[:last]] + ([layers[last:]] if layers[last:] else [])
        parts: list[_Part] = []
        for run, known in zip(runs, self._transfer.map(self._pushed_before, runs), strict=True):
            parent = parts[-1].uuid if parts else ""
            if known and known.parent_uuid in ("", parent):
                parts.append(known)
            else:
                own = run[0] if len(run) == 1 else str(uuid.uuid5(uuid.UUID(run[0]), " ".join(run)))
                parts.append(_Part(run, own, parent))
        return parts

    def send(self, part: _Part) -> RemoteBlob:
        subject, blob, action = short(part.layers[-1]), part.copy, "already there"
        if blob is None:
            with scratch_file(self._mover.layers.root) as file:
                with ExitStack() as stack:
                    layer = self._open(part, stack)
                    layer.uuid = part.uuid
                    digest, size = self._mover.export(layer, file, subject, part.parent_uuid)
                blob = RemoteBlob(location=self._repository.location, digest=digest, size=size)

                def chunks() -> Iterator[bytes]:
                    on_bytes = self._transfer.counter(subject, "uploading", size)
                    for chunk in read_chunks(file.fileno(), 0, size):
                        yield chunk
                        on_bytes(len(chunk))

                if self._upload(digest, size, chunks):
                    self.sent.append(size)
                    action = "uploaded"
        self._transfer.report(subject, action, blob.size, blob.size)
        return blob

    def commit(self, tag: str, manifest: Manifest, blobs: list[RemoteBlob]) -> None:
        settings = {
            "architecture": manifest.architecture,
            "os": "linux",
            "created": manifest.created.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "config": oci.RunConfig.of(manifest.config).model_dump(exclude_defaults=True),
            "rootfs": {"type": "layers", "diff_ids": [blob.digest for blob in blobs]},
        }
        config = json.dumps(
            settings | ({oci.BOOT_READS: manifest.boot_reads} if manifest.boot_reads else {})
        ).encode()
        self._upload(oci.digest_of(config), len(config), lambda: [config])
        document = {
            "schemaVersion": 2,
            "mediaType": oci.IMAGE_MANIFEST,
            "config": {"mediaType": oci.IMAGE_CONFIG, "digest": oci.digest_of(config), "size": len(config)},
            "layers": [_describe(blob) for blob in blobs],
        }
        self._repository.put_manifest(tag, json.dumps(document).encode())

    def _pushed_before(self, run: tuple[str, ...]) -> _Part | None:
        copy = self._mover.copy_at(run[0], self._repository.location)
        if copy and len(run) == 1:
            with suppress(NotFound, CorruptData):
                reader = RangeReader(copy, self._repository.stream)
                layer = retrying(lambda: Layer(reader), TRANSFER_PATIENCE_SECONDS, self._transfer.sleep)
                return _Part(run, layer.uuid, layer.parent_uuid, copy)
        return None

    def _open(self, part: _Part, stack: ExitStack) -> Layer:
        layers = [stack.enter_context(self._mover.opened(layer)) for layer in part.layers]
        if len(layers) == 1:
            return layers[0]
        merged = stack.enter_context(self._mover.partial_path())
        compact(layers, merged, uuid=part.uuid, parent_uuid=part.parent_uuid)
        return stack.enter_context(Layer.open(merged))

    def _upload(self, digest: str, size: int, chunks: Callable[[], Iterable[bytes]]) -> bool:
        if self._repository.has_blob(digest):
            return False
        patience = TRANSFER_PATIENCE_SECONDS + size / _SLOW_BYTES_PER_SECOND
        retrying(lambda: self._repository.upload_blob(digest, size, chunks), patience, self._transfer.sleep)
        return True


def _describe(blob: RemoteBlob) -> dict[str, object]:
    notes = {
        "version": "0.1.0",
        "blob-digest": blob.digest,
        "blob-size": str(blob.size),
        "blob-fs-type": "ext4",
    }
    annotations = {ANNOTATION + key: value for key, value in notes.items()}
    return {
        "mediaType": oci.PLAIN_LAYER,
        "digest": blob.digest,
        "size": blob.size,
        "annotations": annotations,
    }
