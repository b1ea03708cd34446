"""Ranged reads of layers that lie in a registry or a store."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from aenv_cli.errors import CorruptData
from aenv_cli.files import write_atomically
from aenv_cli.registry.access import Access
from aenv_cli.registry.documents import parse
from aenv_cli.registry.layers import RemoteBlob
from aenv_cli.registry.manifest import Record
from aenv_cli.registry.objects import ObjectStore, blob_key, open_store
from aenv_cli.registry.reference import registry_host

# Yields the bytes of the blob with this digest from a start to an end, in one attempt.
Stream = Callable[[str, int, int], Generator[bytes, None, None]]


class _Remembered(Record):
    version: Literal[1] = 1
    location: str
    access: Access


class RangeReader:
    """A remote blob as a `BlobSource`. Each read is one attempt, from any thread."""

    def __init__(self, blob: RemoteBlob, stream: Stream) -> None:
        self._blob = blob
        self._stream = stream

    @property
    def size(self) -> int:
        return self._blob.size

    def read_at(self, offset: int, length: int) -> bytes:
        end = min(offset + length, self.size)
        data = b"".join(self._stream(self._blob.digest, offset, end)) if end > offset else b""
        if len(data) != length:
            cause = f"got {len(data)} of {length} bytes at {offset}"
            message = f"cannot read {self._blob.digest} from {self._blob.location}: {cause}"
            raise CorruptData(message, hint="if it lasts, the copy there is damaged: push it again")
        return data


class Remotes:
    """What it takes to reach each location, kept in a folder that the node's processes share."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._lock = threading.Lock()
        self._streams: dict[str, tuple[bytes, Stream]] = {}

    def remember(self, location: str, access: Access) -> None:
        """Keep the part of `access` that `location` needs. Open readers use it from their next read."""
        host = registry_host(location) if location.startswith("registry://") else None
        logins = {name: login for name, login in access.logins.items() if registry_host(name) == host}
        needed = Access() if location.startswith("file://") else access.model_copy(update={"logins": logins})
        data = _Remembered(location=location, access=needed).model_dump_json().encode()
        if self._read(location) != data:
            write_atomically(self._path(location), data)

    def open(self, blob: RemoteBlob) -> RangeReader:
        """Return a reader, without any request.

        Its reads raise RemoteError for what may pass, NotFound, and CorruptData for a short reply.
        """
        return RangeReader(blob, lambda digest, start, end: self.stream(blob.location)(digest, start, end))

    def stream(self, location: str) -> Stream:
        data = self._read(location)
        with self._lock:
            if location not in self._streams or self._streams[location][0] != data:
                what = str(self._path(location))
                access = (
                    parse(_Remembered, data, what, hint="delete it and pull again").access
                    if data
                    else Access()
                )
                self._streams[location] = (data, self._connect(location, access))
            return self._streams[location][1]

    def _connect(self, location: str, access: Access) -> Stream:
        if not location.startswith("registry://"):
            return store_stream(open_store(location, access))
        # Imported here, so that a storage process with no remote layer never loads an HTTP client.
        from aenv_cli.registry.repository import Repository

        host, _, name = location.removeprefix("registry://").partition("/")
        repository = Repository(host, name, access)
        # When a new login replaces it, its connections last until its last read ends.
        weakref.finalize(repository, repository.session.close)
        return repository.stream

    def _read(self, location: str) -> bytes:
        with suppress(FileNotFoundError):
            return self._path(location).read_bytes()
        return b""

    def _path(self, location: str) -> Path:
        return self._folder / f"{hashlib.sha256(location.encode()).hexdigest()[:32]}.json"


def store_stream(store: ObjectStore) -> Stream:
    return lambda digest, start, end: store.stream(blob_key(digest), start, end)
