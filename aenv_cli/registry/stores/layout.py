"""What a store holds, and under which keys. docs/stores.md describes it."""

import hashlib
from typing import Literal, Self

from pydantic import Field, model_validator

from aenv_cli.errors import LimitExceeded
from aenv_cli.registry.documents import MAX_DOCUMENT_BYTES, Model, parse
from aenv_cli.registry.layers import BlockHashes, RemoteBlob
from aenv_cli.registry.manifest import LayerChain, LayerId, Manifest, Ranges, Record
from aenv_cli.registry.objects import ObjectStore
from aenv_cli.registry.oci import Digest

SNAPSHOTS, IMAGES, HINTS, CLAIMS = "snapshots/", "images/", "layers/", "claims/"
BOOTS, REPLACED = "boots/", "replaced/"
MAX_SNAPSHOT_LAYERS = 10_000


class Blob(Record):
    digest: Digest
    size: int = Field(gt=0, lt=2**63)
    # As in `RemoteBlob`. An older release drops both.
    hashes: BlockHashes | None = None
    holder: str = ""

    @classmethod
    def of(cls, copy: RemoteBlob) -> Self:
        return cls(digest=copy.digest, size=copy.size, hashes=copy.hashes, holder=copy.holder)

    def at(self, location: str) -> RemoteBlob:
        return RemoteBlob(location=location, **dict(self))


class Hint(Record):
    """Where a layer was put, which spares a push compressing it to find out. It keeps nothing alive."""

    version: Literal[1] = 1
    blob: Blob


class BootReads(Record):
    """What a boot reads of a converted image. It keeps nothing alive."""

    version: Literal[1] = 1
    ranges: Ranges


class Claim(Record):
    """Blobs that a running push counts on, or that a running collection may delete."""

    version: Literal[1] = 1
    digests: tuple[Digest, ...]


class Replaced(Record):
    """Blobs that a name ceased to use when this was written. Other hosts may still be reading them."""

    version: Literal[1] = 1
    digests: tuple[Digest, ...]


class Root(Record):
    """A document that keeps blobs alive."""

    version: Literal[1] = 1
    blobs: dict[LayerId, Blob] = Field(max_length=MAX_SNAPSHOT_LAYERS)

    def _covering(self, layers: list[str] | tuple[str, ...]) -> Self:
        if set(layers) != set(self.blobs):
            raise ValueError("its layers and its blobs differ")
        return self


class StoredSnapshot(Root):
    manifest: Manifest

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        return self._covering(self.manifest.layers)


class StoredImage(Root):
    """The disk that converting an OCI layer, on top of those below it, gave."""

    disk: LayerChain

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        return self._covering(self.disk.layers)


def snapshot_key(name: str) -> str:
    return f"{SNAPSHOTS}{name}.json"


def image_key(chain_id: str, disk_size: int) -> str:
    return f"{IMAGES}{chain_id.removeprefix('sha256:')}-{disk_size}.json"


def replaced_prefix(name: str) -> str:
    return f"{REPLACED}{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def hint_key(layer: str) -> str:
    return f"{HINTS}{layer}.json"


def boot_reads_key(disk: LayerChain) -> str:
    return f"{BOOTS}{disk.layers[-1]}.json"


def read(store: ObjectStore, key: str, model: type[Model]) -> Model | None:
    data = store.get(key, MAX_DOCUMENT_BYTES)
    what, hint = f"{store.location}/{key}", "push it again, or delete that object"
    return None if data is None else parse(model, data, what, hint=hint)


def write(store: ObjectStore, key: str, document: Record, *, replace: bool = True) -> bool:
    data = document.model_dump_json().encode()
    if len(data) > MAX_DOCUMENT_BYTES:
        message = f"cannot write {store.location}/{key}: it passes the limit of {MAX_DOCUMENT_BYTES} bytes"
        raise LimitExceeded(message, hint="shorten the snapshot's labels and variables")
    return store.put(key, data, replace=replace)
