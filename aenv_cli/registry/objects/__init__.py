"""The little that a snapshot store asks of S3 or of a directory."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from aenv_cli.errors import LimitExceeded
from aenv_cli.registry.access import Access

BLOBS, TABLES = "blobs/", "hashes/"
_TABLE = "table:"


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    # By the store's own clock, in seconds since 1970.
    modified: float


class ObjectStore(Protocol):
    """Objects appear whole and durable, and at once to every reader and listing. Thread-safe."""

    location: str

    def stream(self, key: str, start: int, end: int) -> Generator[bytes, None, None]:
        """Yield an object's bytes from `start` to `end`, in one attempt. There may be fewer."""

    def get(self, key: str, limit: int) -> bytes | None:
        """Return a small object, or None if it is absent."""

    def stat(self, key: str) -> Entry | None: ...

    def put(self, key: str, data: bytes, *, replace: bool = True) -> bool:
        """Write a small object. Without `replace` an existing one stays, and the result is False."""

    def upload(self, key: str, path: Path, on_bytes: Callable[[int], None]) -> None:
        """Write a file of any size. An exception from `on_bytes` cancels the upload."""

    def entries(self, prefix: str) -> list[Entry]:
        """List the objects whose key starts with `prefix` and has no slash after it."""

    def delete(self, key: str) -> None:
        """Remove an object if it is there."""


def table_name(digest: str) -> str:
    """Name a blob's table of hashes, for wherever a digest says what to read."""
    return _TABLE + digest.removeprefix("sha256:")


def blob_key(digest: str) -> str:
    if digest.startswith(_TABLE):
        return f"{TABLES}{digest.removeprefix(_TABLE)}.table"
    return f"{BLOBS}{digest.removeprefix('sha256:')}.zfile"


def within_limit(store: ObjectStore, key: str, data: bytes, limit: int) -> bytes:
    if len(data) > limit:
        message = f"{store.location}/{key} passes the limit of {limit} bytes"
        raise LimitExceeded(message, hint="aenv did not write it: move it out of the store")
    return data


def open_store(location: str, access: Access) -> ObjectStore:
    """Open a location as `parse_store` spells it."""
    # Imported here because boto3 alone takes a quarter of a second.
    if location.startswith("s3://"):
        from aenv_cli.registry.objects.s3 import S3Store

        return S3Store(location, access)
    from aenv_cli.registry.objects.directory import DirectoryStore

    return DirectoryStore(location)
