"""Turns an OCI image into a disk."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import BinaryIO

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import InvalidInput, Unsupported
from aenv_cli.registry import convert, oci
from aenv_cli.registry.access import Access
from aenv_cli.registry.documents import parse
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import ImageConfig, LayerChain, Ranges
from aenv_cli.registry.mover import LayerMover
from aenv_cli.registry.native import NativeImage, is_native
from aenv_cli.registry.progress import Progress, no_progress
from aenv_cli.registry.publish import push_image
from aenv_cli.registry.reference import ImageRef, LocalRef, SnapshotRef, parse_source
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.retry import one_line
from aenv_cli.registry.sources import ImageSource, open_repository, open_source
from aenv_cli.registry.stores.converted import SharedImage
from aenv_cli.registry.transfer import PARALLEL_LAYERS, Transfer, path_of, scratch_file, short

__all__ = [
    "Image",
    "pull_image",
    "push_image",
    "read_architecture",
    "read_config",
    "read_platforms",
    "resolve_digest",
]


@dataclass(frozen=True)
class Image:
    reference: str
    digest: str
    config: ImageConfig
    disk: LayerChain
    boot_reads: Ranges = ()


def resolve_digest(source: str, access: Access) -> str:
    """Return the digest that `pull_image` would give the image now, fetching no layer."""
    ref = _parse(source, access)
    if isinstance(ref, LocalRef):
        with open_source(ref, access, wanted=None) as image:
            return image.digest
    with open_repository(ref, access) as repository:
        return ref.digest or repository.tag_digest(ref.tag)


def read_architecture(source: str, access: Access) -> Architecture:
    """Return what an image is for. Of several, that is the host's own."""
    with open_source(_parse(source, access), access, wanted=None) as image:
        return image.config.runs_on or HOST


def read_config(source: str, access: Access, architecture: Architecture = HOST) -> ImageConfig:
    """Return the settings that `pull_image` would give the image now, fetching no layer."""
    with open_source(_parse(source, access), access, wanted=architecture) as image:
        return image.config.config.image_config()


def read_platforms(ref: ImageRef, access: Access) -> tuple[oci.Descriptor, list[oci.Platform]]:
    """Describe the manifest or the index that a name stands for, and list the platforms that it serves."""
    with open_repository(ref, access) as repository:
        top = repository.manifest(ref.digest or ref.tag)
    manifest = parse(oci.Manifest, top, f"the manifest of {ref}", hint=oci.REBUILD)
    descriptor = oci.Descriptor(mediaType=manifest.mediaType, digest=oci.digest_of(top), size=len(top))
    if manifest.manifests is not None:
        return descriptor, [entry.platform for entry in manifest.manifests if entry.platform]
    with open_source(replace(ref, digest=descriptor.digest), access, wanted=None) as image:
        return descriptor, [oci.Platform.model_validate(image.config.model_dump())]


def pull_image(
    source: str,
    lease: Lease,
    access: Access,
    *,
    disk_size: int,
    remotes: Remotes,
    architecture: Architecture = HOST,
    eager: bool = False,
    store: str = "",
    store_access: Access | None = None,
    progress: Progress = no_progress,
) -> Image:
    """Make an image's layers known here, and with `eager` local.

    Conversions are shared through `store`, which is reached with `store_access`, else `access`.
    An OverlayBD image brings a disk size of its own, and grows to `disk_size` only with `eager`.
    """
    with (
        open_source(_parse(source, access), access, lease.layers.root, architecture) as image,
        Transfer(progress) as transfer,
    ):
        mover = LayerMover(lease, remotes, transfer, access.project)
        boot_reads: Ranges = ()
        if is_native(image):
            disk, boot_reads = NativeImage(image, mover, access).pull(eager=eager), image.config.boot_reads
        elif store and image.layers:
            shared = SharedImage(
                store, store_access or access, mover, image.config.rootfs.diff_ids, disk_size
            )
            disk = _convert_once(image, mover, shared, disk_size)
            boot_reads = shared.boot_reads(disk)
        else:
            disk = _convert(image, mover, convert.empty_disk(lease, disk_size, mover.project))
        if eager:
            _make_local(mover, disk)
            disk = convert.grow_disk(lease, disk, max(disk.size, disk_size))
    return Image(image.name, image.digest, image.config.config.image_config(), disk, boot_reads)


def _parse(source: str, access: Access) -> ImageRef | LocalRef:
    ref = parse_source(source, access)
    if isinstance(ref, SnapshotRef):
        raise InvalidInput(f"{ref} is a pushed snapshot, not an image", hint="`aenv pull` fetches it")
    return ref


def _convert_once(image: ImageSource, mover: LayerMover, shared: SharedImage, disk_size: int) -> LayerChain:
    disk = shared.deepest(at_least=len(image.layers))
    if disk is None:
        local = _converted_here(image, mover, convert.empty_disk(mover.lease, disk_size, mover.project))
        disk = _convert(image, mover, shared.deepest(at_least=_depth(local)) or local)
        shared.publish(disk)
    for depth, diff_id in enumerate(image.config.rootfs.diff_ids, 1):
        below = LayerChain(size=disk.size, layers=disk.layers[:depth])
        if not convert.find_converted(mover.lease, below, diff_id):
            convert.remember_converted(mover.lease, below, diff_id, disk.layers[depth])
    return disk


def _depth(disk: LayerChain) -> int:
    """Count the image's layers in a disk, whose lowest layer is the empty file system."""
    return len(disk.layers) - 1


def _converted_here(image: ImageSource, mover: LayerMover, disk: LayerChain) -> LayerChain:
    for diff_id in image.config.rootfs.diff_ids[_depth(disk) :]:
        if not (found := convert.find_converted(mover.lease, disk, diff_id)):
            break
        disk = found
    return disk


def _convert(image: ImageSource, mover: LayerMover, disk: LayerChain) -> LayerChain:
    """Add to `disk` the image's layers that it lacks. Several download while one converts."""
    disk = _converted_here(image, mover, disk)
    transfer, done = mover.transfer, _depth(disk)
    for blob in image.layers[:done]:
        transfer.report(short(blob.digest), "already here")
    blobs, diff_ids = image.layers[done:], image.config.rootfs.diff_ids[done:]
    for blob in blobs:
        if "tar" not in (blob.mediaType or "tar") or blob.mediaType.endswith("+encrypted"):
            message = f"{image.name} has a layer of type {one_line(blob.mediaType)}"
            raise Unsupported(message, hint="aenv reads tar layers: plain, gzip or zstd")

    def download(blob: oci.Descriptor) -> BinaryIO:
        file = files.enter_context(scratch_file(mover.layers.root))
        image.download(blob, file, transfer)
        return file

    with ExitStack() as files, transfer.running(download, blobs, PARALLEL_LAYERS) as downloads:
        for blob, diff_id, file in zip(blobs, diff_ids, downloads, strict=True):
            with file:
                disk = _convert_layer(mover, disk, diff_id, blob, file)
    return disk


def _convert_layer(
    mover: LayerMover, below: LayerChain, diff_id: str, blob: oci.Descriptor, file: BinaryIO
) -> LayerChain:
    _make_local(mover, below)
    on_bytes, seen = mover.transfer.counter(short(blob.digest), "converting", blob.size), 0

    def on_position(position: int) -> None:
        nonlocal seen
        on_bytes(position - seen)
        seen = position

    disk = convert.convert_layer(mover.lease, below, diff_id, path_of(file), on_position)
    mover.transfer.report(short(blob.digest), "converted", blob.size, blob.size)
    return disk


def _make_local(mover: LayerMover, disk: LayerChain) -> None:
    remote = [layer for layer in dict.fromkeys(disk.layers) if not mover.is_local(layer)]
    mover.transfer.map(mover.make_local, remote, PARALLEL_LAYERS)
