"""The folder of sealed layers, which the node, its workers and the storage process share.

A layer is known here if it has a local file, `ID.lsmt`, or a record of a remote copy, `ID.origin`.
"""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from aenv_cli.files import write_atomically
from aenv_cli.observers import Observers
from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import Record


class BlockHashes(Record):
    """What a document says of a blob's blocks. `block_hashes.py` makes them."""

    # Those of another version are ignored: the store has every block anyway.
    version: int
    # Of the blob as it is stored, from `ending_start` on. Opening a layer reads those blocks.
    ending: bytes = b""
    # Of the table. Empty if the ending is the whole blob, which then has no table.
    table: bytes = b""


class RemoteBlob(Record):
    """A layer's bytes in a registry or a store."""

    # "registry://HOST/REPOSITORY", "s3://BUCKET/PREFIX" or "file:///DIR".
    # What a project has pulled has "PROJECT~" before that: the same URL may be another server to others.
    location: str
    digest: str
    size: int
    # With these, a cluster's nodes may take its blocks from each other.
    hashes: BlockHashes | None = None
    # The node that had the layer's own file when it last pushed it.
    holder: str = ""


def location_for(project: str, url: str) -> str:
    return f"{project}~{url}" if project else url


def split_location(location: str) -> tuple[str, str]:
    """Return the project, if any, and the URL."""
    tagged = re.fullmatch(r"([\w-]+)~(.*)", location)
    return (tagged[1], tagged[2]) if tagged else ("", location)


class _Origin(Record):
    version: Literal[1] = 1
    copies: tuple[RemoteBlob, ...]


class LayerStore:
    def __init__(self, root: Path) -> None:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.root = root
        self._lock = threading.Lock()
        self._held: Counter[str] = Counter()
        # Told of the layers that their last lease let go, since nothing may refer to them any more.
        self.on_release = Observers[[set[str]]]()

    def path(self, layer: str) -> Path:
        return self.root / f"{layer}.lsmt"

    def is_local(self, layer: str) -> bool:
        """A disk's error is raised, since a layer that counts as remote may be dropped or fetched over."""
        try:
            os.stat(f"{self.root}/{layer}.lsmt")  # Several times quicker than through `path`.
        except FileNotFoundError:
            return False
        return True

    def has(self, layer: str) -> bool:
        return self.is_local(layer) or self._origin_path(layer).exists()

    def ids(self) -> set[str]:
        return {path.stem for path in self.root.iterdir() if path.suffix in (".lsmt", ".origin")}

    def copies(self, layer: str) -> tuple[RemoteBlob, ...]:
        """Return the remote copies of a layer, the one last recorded first."""
        path = self._origin_path(layer)
        try:
            return parse(_Origin, path.read_bytes(), str(path), hint="run `aenv fsck`").copies
        except FileNotFoundError:
            return ()

    def only_remote_digests(self) -> set[str]:
        """Return the blobs that layers without a local file depend on."""
        remote = [layer for layer in self.ids() if not self.is_local(layer)]
        return {copy.digest for layer in remote for copy in self.copies(layer)}

    def add_copy(self, layer: str, blob: RemoteBlob) -> None:
        with self._lock:
            known = self.copies(layer)
            if not blob.hashes:  # An older release leaves them out when it pushes the same blob again.
                same = (
                    copy for copy in known if (copy.location, copy.digest) == (blob.location, blob.digest)
                )
                blob = next((copy for copy in same if copy.hashes), blob)
            copies = (blob, *(copy for copy in known if copy.location != blob.location))
            if copies != known:
                write_atomically(self._origin_path(layer), _Origin(copies=copies).model_dump_json().encode())

    @contextmanager
    def lease(self) -> Iterator["Lease"]:
        """Keep layers from removal until the catalog refers to them, or the work has failed."""
        lease = Lease(self)
        try:
            yield lease
        finally:
            lease.release(lease.held)

    def trash(self, layers: Iterable[str], is_needed: Callable[[str], bool]) -> list[Path]:
        """Forget those of `layers` that no lease holds and that `is_needed` does not claim.

        This only renames, which is quick. Pass the result to `empty_trash`, which may not be.
        """
        trashed = []
        for layer in layers:
            with self._lock:
                if not self._held[layer] and not is_needed(layer):
                    for path in (self.path(layer), self._origin_path(layer)):
                        with suppress(FileNotFoundError):
                            trashed.append(path.rename(path.with_name(f"{path.name}.trash")))
        return trashed

    def drop_local_files(self, layers: Iterable[str]) -> list[Path]:
        """Like `trash`, for the files of layers that stay known through a remote copy."""
        with self._lock:
            paths = [self.path(layer) for layer in layers if not self._held[layer] and self.copies(layer)]
            return [path.rename(path.with_name(f"{path.name}.trash")) for path in paths if path.exists()]

    def empty_trash(self, paths: Iterable[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)

    def _origin_path(self, layer: str) -> Path:
        return self.root / f"{layer}.origin"


class Lease:
    def __init__(self, layers: LayerStore) -> None:
        self.layers = layers
        self.held: set[str] = set()

    def hold(self, layer: str) -> bool:
        """Protect a layer, which may be yet to be written, and tell whether it is known already."""
        self.hold_all([layer])
        return self.layers.has(layer)

    def hold_all(self, layers: Iterable[str]) -> None:
        with self.layers._lock:
            new = set(layers) - self.held
            self.held |= new
            self.layers._held.update(new)

    def release(self, layers: Iterable[str]) -> None:
        with self.layers._lock:
            gone = self.held.intersection(layers)
            self.held -= gone
            holders = self.layers._held
            holders.subtract(gone)
            free = {layer for layer in gone if not holders[layer]}
            for layer in free:
                holders.pop(layer)
        self.layers.on_release.notify(free)
