"""Gives an image one shape, whether it lies in a registry, a layout or an archive."""

import io
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydantic import RootModel

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import InvalidInput, LimitExceeded, NotFound
from aenv_cli.registry import oci
from aenv_cli.registry.access import Access
from aenv_cli.registry.archives import EXPORT_AGAIN, ImageFiles, open_files
from aenv_cli.registry.authorizer import Denied
from aenv_cli.registry.documents import MAX_DOCUMENT_BYTES, parse
from aenv_cli.registry.reference import ImageRef, LocalRef, mirrored, parse_image
from aenv_cli.registry.remote import Stream
from aenv_cli.registry.repository import Repository
from aenv_cli.registry.retry import one_line
from aenv_cli.registry.transfer import Transfer, short, verify_digest

_NAME_ANNOTATIONS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")


@dataclass(frozen=True)
class ImageSource:
    name: str
    digest: str
    config: oci.Config
    layers: list[oci.Descriptor]
    stream: Stream
    repository: Repository | None = None
    # False for `docker save`, which states only the digests of the uncompressed layers.
    has_blob_digests: bool = True

    def download(self, layer: oci.Descriptor, file: BinaryIO, transfer: Transfer) -> None:
        on_bytes = transfer.counter(short(layer.digest), "downloading", layer.size)
        found = transfer.download(self.stream, layer.digest, layer.size, file, on_bytes)
        if self.has_blob_digests:
            verify_digest(found, layer.digest, self.name)


class _SavedImage(oci.Document):
    Config: str
    RepoTags: tuple[str, ...] = ()
    Layers: tuple[str, ...] = ()


@contextmanager
def open_source(
    ref: ImageRef | LocalRef, access: Access, scratch: Path | None = None, wanted: Architecture | None = HOST
) -> Iterator[ImageSource]:
    """With None for `wanted`, it may be for either architecture."""
    if isinstance(ref, ImageRef):
        with open_repository(ref, access) as repository:
            yield _from_registry(ref, repository, wanted)
    else:
        with open_files(ref, scratch) as files:
            yield (_from_docker_save if ref.kind == "docker-archive" else _from_layout)(ref, files, wanted)


@contextmanager
def open_repository(ref: ImageRef, access: Access) -> Iterator[Repository]:
    origin = mirrored(ref, access)
    with closing(Repository(origin.host, origin.repository, access)) as repository:
        try:
            yield repository
        except Denied as error:
            if not error.anonymous:
                raise
            # Registries answer alike for a private repository and for one that does not exist.
            hint = f"check the name, or {error.hint}"
            raise NotFound(f"no image {ref}, or it needs a login", hint=hint) from error


def _from_registry(ref: ImageRef, repository: Repository, wanted: Architecture | None) -> ImageSource:
    name, top = str(ref), repository.manifest(ref.digest or ref.tag)
    config, layers = oci.find_image(name, top, lambda entry: repository.manifest(entry.digest), wanted)
    settings = oci.parse_config(name, _read_document(name, repository.stream, config), len(layers), wanted)
    return ImageSource(name, oci.digest_of(top), settings, layers, repository.stream, repository)


def _from_layout(ref: LocalRef, files: ImageFiles, wanted: Architecture | None) -> ImageSource:
    def stream(digest: str, start: int, end: int) -> Generator[bytes, None, None]:
        return files.stream(f"blobs/{digest.replace(':', '/')}", start, end)

    def fetch(entry: oci.Descriptor) -> bytes:
        return _read_document(name, stream, entry)

    name, top = str(ref), files.read("index.json")
    entries, names = _index_of(name, top)
    # Entries without names are one image's platforms.
    if ref.tag or any(names) or len(entries) == 1:
        top = fetch(entries[_choose(ref, names)])
    config, layers = oci.find_image(name, top, fetch, wanted)
    settings = oci.parse_config(name, fetch(config), len(layers), wanted)
    return ImageSource(name, oci.digest_of(top), settings, layers, stream)


def _from_docker_save(ref: LocalRef, files: ImageFiles, wanted: Architecture | None) -> ImageSource:
    name = str(ref)
    images = _saved_images(name, files)
    image = images[_choose(ref, [list(image.RepoTags) for image in images])]
    config = files.read(image.Config)
    settings = oci.parse_config(name, config, len(image.Layers), wanted)
    paths = dict(zip(settings.rootfs.diff_ids, image.Layers, strict=True))
    layers = [oci.Descriptor(digest=key, size=files.size(paths[key])) for key in settings.rootfs.diff_ids]

    def stream(digest: str, start: int, end: int) -> Generator[bytes, None, None]:
        return files.stream(paths[digest], start, end)

    return ImageSource(name, oci.digest_of(config), settings, layers, stream, has_blob_digests=False)


def _index_of(name: str, index: bytes) -> tuple[list[oci.Descriptor], list[list[str]]]:
    """Return a layout's entries, and the names of each."""
    entries = parse(oci.Manifest, index, f"the index of {name}", hint=EXPORT_AGAIN).manifests or []
    return entries, [
        [entry.annotations[key] for key in _NAME_ANNOTATIONS if key in entry.annotations] for entry in entries
    ]


def _saved_images(name: str, files: ImageFiles) -> list[_SavedImage]:
    listing = files.read("manifest.json")
    return parse(RootModel[list[_SavedImage]], listing, f"the manifest of {name}", hint=EXPORT_AGAIN).root


def images_in(tar: Path) -> list[tuple[LocalRef, list[str]]]:
    """List the images of a `docker save` or of a layout's tar, each with its names."""
    with open_files(saved := LocalRef("docker-archive", tar), None) as files:
        if files.has("manifest.json") or not files.has("index.json"):
            kind, names = saved.kind, [list(image.RepoTags) for image in _saved_images(str(saved), files)]
        else:
            kind, (_, names) = "oci-archive", _index_of(str(saved), files.read("index.json"))
            if not any(names):
                return [(LocalRef(kind, tar), [])]
            # A layout may name an image by its tag alone.
            names = [[name for name in own if ":" in name or "/" in name] for own in names]
    return [(LocalRef(kind, tar, f"@{number}"), own) for number, own in enumerate(names)]


def _choose(ref: LocalRef, names: list[list[str]]) -> int:
    """Return which of a layout's or an archive's images is meant, given the names of each."""
    if len(names) == 1 and not ref.tag:
        return 0
    if ref.tag in (positions := [f"@{number}" for number in range(len(names))]):
        return positions.index(ref.tag)
    wanted = ref.tag or "latest"
    fitting = [index for index, own in enumerate(names) if wanted in own]
    fitting = fitting or [
        index for index, own in enumerate(names) if any(_means(wanted, name) for name in own)
    ]
    if len(fitting) == 1:
        return fitting[0]
    hint = f"its tags: {one_line(', '.join(name for own in names for name in own)) or 'none'}"
    if fitting or (names and not ref.tag):
        raise InvalidInput(f"{ref} holds several images: name one after a colon", hint=hint)
    raise NotFound(f"no image {ref}", hint=hint)


def _means(wanted: str, name: str) -> bool:
    with suppress(InvalidInput):
        return name.endswith(f":{wanted}") or parse_image(wanted) == parse_image(name)
    return False


def _read_document(name: str, stream: Stream, entry: oci.Descriptor) -> bytes:
    if entry.size > MAX_DOCUMENT_BYTES:
        raise LimitExceeded(
            f"{entry.digest} of {name} passes the limit of {MAX_DOCUMENT_BYTES} bytes", hint=oci.REBUILD
        )
    buffer = io.BytesIO()
    verify_digest(Transfer().download(stream, entry.digest, entry.size, buffer), entry.digest, name)
    return buffer.getvalue()
