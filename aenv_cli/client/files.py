"""A sandbox's files."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from aenv_cli.client import trees
from aenv_cli.client.connection import Connection, Frames
from aenv_cli.client.models import Copied, FileEntry
from aenv_cli.frames import Kind, json_frame

LocalPath = str | os.PathLike[str]
_BATCH = 256 << 10


class Files:
    """A relative path starts at the home of `user`, if one is given, else at the working directory.

    New files belong to `user`, or to the image's own, and missing parents are made.
    """

    def __init__(self, connection: Connection, sandbox: str) -> None:
        self._connection = connection
        self._query = {"sandbox": sandbox}

    def _take(self, what: str, path: str, user: str) -> "closing[Frames]":
        body = {"take": what, "path": path, "user": user}
        return closing(self._connection.stream("POST", "/sandbox/download", self._query, body))

    def _put(self, path: str, name: str, user: str, entries: Iterable[bytes]) -> str:
        place = json_frame(Kind.EVENT, {"path": path, "name": name, "user": user})
        frames = _batched(chain([place], entries, [json_frame(Kind.RESULT, {})]))
        return str(self._connection.call("POST", "/sandbox/upload", self._query, frames)["path"])

    def read(self, path: str, *, user: str = "") -> bytes:
        with self._take("content", path, user) as frames:
            return b"".join(data for _, data in frames)

    def read_text(self, path: str, *, user: str = "") -> str:
        return self.read(path, user=user).decode()

    def write(self, path: str, data: bytes | str, *, mode: int | None = None, user: str = "") -> None:
        entry = json_frame(Kind.EVENT, {"name": "", "kind": "file", "mode": mode})
        content = trees.content_frames(data.encode() if isinstance(data, str) else data)
        self._put(path, "", user, chain([entry], content))

    def listdir(self, path: str = ".", *, user: str = "") -> list[FileEntry]:
        with self._take("listing", path, user) as frames:
            return [FileEntry.parse(json.loads(entry)) for _, entry in frames]

    def upload(self, source: LocalPath, destination: str, *, user: str = "") -> Copied:
        """Copy a file or a folder in, as `cp -a` would. `DIR/.` copies the content of DIR."""
        source = os.fspath(source)
        skipped: list[str] = []
        path = self._put(destination, trees.last_name(source), user, trees.pack(source, skipped))
        return Copied(path, skipped)

    def download(
        self, source: str, destination: LocalPath = ".", *, user: str = "", overwrite: bool = True
    ) -> Copied:
        """Copy a file or a folder out. Whatever the guest sends, nothing is written outside `destination`."""
        skipped: list[str] = []
        with self._take("tree", source, user) as frames:
            name = trees.last_name(source)
            path = trees.unpack(frames, os.fspath(destination), name, overwrite=overwrite, skipped=skipped)
        return Copied(path, skipped)


def _batched(frames: Iterable[bytes]) -> Iterator[bytes]:
    batch = bytearray()
    for one in frames:
        batch += one
        if len(batch) >= _BATCH:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)
