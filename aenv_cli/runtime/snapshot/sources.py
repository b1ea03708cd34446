"""What each source last stood for on this node, and whether it has moved on since."""

import asyncio
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from typing import Literal

from aenv_cli.architectures import Architecture
from aenv_cli.errors import AenvError, NotFound, RemoteError
from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import Manifest, Record
from aenv_cli.registry.reference import LocalRef, is_snapshot_url, parse_snapshot, parse_source
from aenv_cli.registry.stores.renaming import manifest_for
from aenv_cli.registry.stores.snapshots import stored_manifest
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.projects import project_of, qualified, shown, within
from aenv_cli.runtime.records import Snapshot, now

# How long a start waits to hear from a store, when it has a local copy to fall back on.
CHECK_SECONDS = 5
_META = {Architecture.AMD64: "source:", Architecture.ARM64: "source-arm64:"}
_ANY_PATH = Access(local_paths=True)


class Sighting(Record):
    version: Literal[1] = 1
    snapshot_id: str
    at: datetime
    # Of an image on this host: the state of its file, and the recipe that made the template, as JSON.
    stamp: str = ""
    recipe: str = ""


class Sources:
    def __init__(self, catalog: Catalog, layers: LayerStore) -> None:
        self._catalog = catalog
        self._layers = layers

    def note(self, source: str, snapshot: Snapshot, *, stamp: str = "", recipe: str = "") -> None:
        sighting = Sighting(snapshot_id=snapshot.id, at=now(), stamp=stamp, recipe=recipe)
        self._catalog.set_meta(_key(source, snapshot.manifest.architecture), sighting.model_dump_json())

    def last_seen(self, source: str, architecture: Architecture) -> Sighting | None:
        text = self._catalog.get_meta(_key(source, architecture))
        return Sighting.model_validate_json(text) if text else None

    def forget_unneeded(self) -> None:
        """Drop the sightings of sources that have no local copy any more."""
        with self._catalog.transaction():
            for architecture, prefix in _META.items():
                for source in self._catalog.meta_under(prefix):
                    with within(project_of(source)):
                        if not self.local_copy(shown(source), architecture):
                            self._catalog.delete_meta(prefix + source)

    def local_copy(self, source: str, architecture: Architecture) -> Snapshot | None:
        """Return what was last pulled from a source or pushed to it, which need not be the newest made.

        An image has a copy for each architecture. A snapshot's URL has one, whatever that is for.
        """
        newest = self._catalog.snapshots.pulled_from(
            source, None if is_snapshot_url(source) else architecture
        )
        seen = self.last_seen(source, architecture)
        # In a cluster, what another node has pulled since arrives without a sighting.
        if not seen or (newest and newest.manifest.created > seen.at):
            return newest
        return self._catalog.snapshots.find(seen.snapshot_id) or newest

    async def has_moved(self, source: str, copy: Snapshot, access: Access) -> bool:
        """A registry's tag stays until it is pulled again. An error means that nobody can tell."""
        if is_snapshot_url(source):
            stored = await _ask_store(source, access)
            if stored and stored.id != copy.id:  # It has the same ID only where it was pushed.
                stored = manifest_for(access.project, stored)
            return not stored or stored.id != copy.id or self.reads_other_blobs(copy.manifest, stored)
        stamp, seen = stamp_of(source, access), self.last_seen(source, copy.manifest.architecture)
        return bool(stamp) and (not seen or (seen.snapshot_id, seen.stamp) != (copy.id, stamp))

    def reads_other_blobs(self, known: Manifest, stored: Manifest) -> bool:
        """Tell whether a snapshot was pushed again in merged layers. The store will not keep the old ones."""
        return not all(map(self._layers.is_local, {*known.layers} - {*stored.layers}))


def stamp_of(source: str, access: Access) -> str:
    """Return what changes whenever an image on this host does, or "" for any other source."""
    if not isinstance(ref := parse_source(source, access), LocalRef):
        return ""
    path = ref.path / "index.json" if ref.kind == "oci" else ref.path
    try:
        status = os.stat(path)
    except OSError as error:
        raise NotFound(f"cannot read {path}: {error.strerror}") from None
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _key(source: str, architecture: Architecture) -> str:
    if not is_snapshot_url(source):
        return _META[architecture] + qualified(source)
    with suppress(AenvError):  # One URL has several spellings.
        source = str(parse_snapshot(source, _ANY_PATH))
    return _META[Architecture.AMD64] + qualified(source)


async def _ask_store(url: str, access: Access) -> Manifest | None:
    ref, answer = parse_snapshot(url, access), Future[Manifest | None]()

    def ask() -> None:
        try:
            answer.set_result(stored_manifest(ref, access))
        except Exception as error:
            answer.set_exception(error)

    # A request cannot be interrupted, and those that stall must not use up a pool's threads.
    answer.set_running_or_notify_cancel()
    threading.Thread(target=ask, name="check", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(answer), CHECK_SECONDS)
    except TimeoutError:
        raise RemoteError(f"no answer from {ref.store} in {CHECK_SECONDS} s") from None
