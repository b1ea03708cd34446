"""Ranged reads of layers that lie in a registry or a store."""

import hashlib
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from pydantic import Field

from aenv_cli.errors import AenvError, CorruptData, InvalidInput, MissingDependency, NotFound, RemoteError
from aenv_cli.files import write_atomically
from aenv_cli.registry.access import Access
from aenv_cli.registry.documents import parse
from aenv_cli.registry.layers import RemoteBlob, location_for, split_location
from aenv_cli.registry.manifest import Record
from aenv_cli.registry.objects import blob_key, open_store
from aenv_cli.registry.reference import registry_host
from aenv_cli.registry.retry import NoCredentials, Refused

MAX_ACCESSES_PER_URL = 8

# Yields the bytes of the blob with this digest from a start to an end, in one attempt.
Stream = Callable[[str, int, int], Generator[bytes, None, None]]


class _Remembered(Record):
    version: Literal[1] = 1
    location: str
    # The node's own first, and then the newest.
    accesses: tuple[Access, ...] = Field(min_length=1)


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
        self._writing = threading.Lock()
        self._streams: dict[str, tuple[bytes, Stream]] = {}

    def remember(self, location: str, access: Access) -> None:
        """Keep the part of `access` that `location` needs. Open readers use it from their next read.

        It replaces only its own older form. Other callers' keys may last longer, and the same URL may have
        meant another server before, which alone has the layers of then.
        """
        host = registry_host(location) if location.startswith("registry://") else None
        logins = {name: login for name, login in access.logins.items() if registry_host(name) == host}
        needed = Access() if location.startswith("file://") else access.model_copy(update={"logins": logins})
        location = location_for(access.project, location)
        with self._writing:
            known, earlier = self._read(location), []
            if known:
                with suppress(CorruptData):
                    earlier = [old for old in self._parse(location, known) if _holder(old) != _holder(needed)]
            accesses = sorted([needed, *earlier], key=lambda one: not _is_the_nodes(one))
            record = _Remembered(location=location, accesses=tuple(accesses[:MAX_ACCESSES_PER_URL]))
            if (data := record.model_dump_json().encode()) != known:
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
                project, url = split_location(location)
                if project and not data:  # The node's own keys must not stand in.
                    raise Refused(f"nothing is known of how to reach {url}", hint="pull from there again")
                accesses = self._parse(location, data) if data else (Access(),)
                if accesses[0].logins:  # A credential helper outlasts a password.
                    accesses += (accesses[0].model_copy(update={"logins": {}}),)
                streams = [self._connect(url, access) for access in accesses]
                self._streams[location] = (data, _Alternatives(streams))
            return self._streams[location][1]

    def _connect(self, location: str, access: Access) -> Stream:
        if not location.startswith("registry://"):
            store = open_store(location, access)
            return lambda digest, start, end: store.stream(blob_key(digest), start, end)
        # Imported here, so that a storage process with no remote layer never loads an HTTP client.
        from aenv_cli.registry.repository import Repository

        host, _, name = location.removeprefix("registry://").partition("/")
        repository = Repository(host, name, access)
        # When a new login replaces it, its connections last until its last read ends.
        weakref.finalize(repository, repository.session.close)
        return repository.stream

    def _parse(self, location: str, data: bytes) -> tuple[Access, ...]:
        return parse(_Remembered, data, str(self._path(location)), hint="pull from there again").accesses

    def _read(self, location: str) -> bytes:
        with suppress(FileNotFoundError):
            return self._path(location).read_bytes()
        return b""

    def _path(self, location: str) -> Path:
        return self._folder / f"{hashlib.sha256(location.encode()).hexdigest()[:32]}.json"


class _Alternatives:
    """Reads with the first access that the server takes and that finds the blob."""

    def __init__(self, streams: list[Stream]) -> None:
        self._streams = streams

    def __call__(self, digest: str, start: int, end: int) -> Generator[bytes, None, None]:
        errors: list[AenvError] = []
        for stream in self._streams:
            with closing(stream(digest, start, end)) as chunks:
                try:
                    first = next(chunks, b"")
                except (NoCredentials, Refused, NotFound, MissingDependency, InvalidInput) as error:
                    errors.append(error)
                    continue
                except RemoteError:  # The next try begins with another, whose server may be up.
                    self._streams = [*(other for other in self._streams if other is not stream), stream]
                    raise
                if errors:
                    self._streams = [stream, *(other for other in self._streams if other is not stream)]
                yield first
                yield from chunks
                return
        # A server that has looked for the blob knows more than one that has refused to.
        raise max(errors, key=lambda error: (isinstance(error, NotFound), isinstance(error, NoCredentials)))


def _is_the_nodes(access: Access) -> bool:
    return not access.env and not access.logins


def _holder(access: Access) -> tuple[object, ...]:
    """Tell accesses apart by server and user. Temporary keys change their ID, so all count as one."""
    env = access.env
    server = [env.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_PROFILE")]
    key = "temporary" if env.get("AWS_SESSION_TOKEN") else env.get("AWS_ACCESS_KEY_ID")
    return bool(env), server, key, [login.username for login in access.logins.values()]
