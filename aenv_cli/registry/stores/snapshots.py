"""Pushes snapshots to a store, and pulls them from one."""

import logging
import os
from typing import NamedTuple

from aenv_cli.errors import AenvError, CorruptData, Incompatible, LimitExceeded, NotFound
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import Lease, location_for
from aenv_cli.registry.manifest import Manifest
from aenv_cli.registry.mover import LayerMover
from aenv_cli.registry.objects import Entry, ObjectStore, open_store
from aenv_cli.registry.progress import Progress, no_progress
from aenv_cli.registry.reference import SnapshotRef, parse_snapshot, parse_store
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.stores import layout
from aenv_cli.registry.stores.collect import collect_replaced, note_replacement
from aenv_cli.registry.stores.renaming import stored_for
from aenv_cli.registry.stores.upload import PushResult, has_blob, uploading
from aenv_cli.registry.transfer import PARALLEL_LAYERS, Transfer, short

log = logging.getLogger(__name__)


def push_snapshot(
    manifest: Manifest,
    dest: str,
    lease: Lease,
    access: Access,
    *,
    remotes: Remotes,
    progress: Progress = no_progress,
    grace_seconds: float = 0,
    holder: str = "",
) -> PushResult:
    """Store a snapshot under a name, replacing any that had it. On return it is durable there.

    With `grace_seconds` it also frees the blobs that such pushes replaced longer ago than that.
    `holder` is this node, if its peers may ask it for the layers whose files it has.
    """
    target = parse_snapshot(dest, access)
    store = open_store(target.store, access)
    with Transfer(progress) as transfer:
        mover = LayerMover(lease, remotes, transfer, access.project)
        with uploading(store, manifest.layers, mover) as upload:
            blobs = dict(upload.blobs)
            for layer in filter(mover.is_local, blobs) if holder else ():
                blobs[layer] = blobs[layer].model_copy(update={"holder": holder})
            stored = layout.StoredSnapshot(manifest=manifest, blobs=blobs)
            if grace_seconds:
                note_replacement(store, target.name, stored)
            # The manifest goes last: another host may restore the moment it appears.
            upload.commit(layout.snapshot_key(target.name), stored)
        # Others may have the same layers, and must never read them from a project's server.
        if not access.project:
            record_copies(store, stored, access, mover)
    if grace_seconds:
        try:
            collect_replaced(store, target.name, grace_seconds, lease.layers.only_remote_digests)
        except AenvError as error:  # The snapshot is there, and the next push tries again.
            log.warning("cannot free replaced snapshots in %s: %s", store.location, error)
    return upload.result


def pull_snapshot(
    url: str,
    lease: Lease,
    access: Access,
    *,
    remotes: Remotes,
    eager: bool = False,
    progress: Progress = no_progress,
) -> Manifest:
    """Make a pushed snapshot's layers known here. Without `eager` none is downloaded."""
    source = parse_snapshot(url, access)
    store = open_store(source.store, access)
    stored = layout.read(store, layout.snapshot_key(source.name), layout.StoredSnapshot)
    if stored is None:
        raise _no_snapshot(source)
    stored = stored_for(access.project, stored)
    with Transfer(progress) as transfer:
        mover = LayerMover(lease, remotes, transfer)
        if lacking := adopt(store, stored, access, mover):
            message = f"cannot pull {source}: the store lacks layer {lacking[0]}, or a part of it"
            raise CorruptData(message, hint="push the snapshot again")
        if eager:
            transfer.map(mover.make_local, stored.blobs, PARALLEL_LAYERS)
    return stored.manifest


def stored_manifest(source: SnapshotRef, access: Access) -> Manifest | None:
    """Return the snapshot that a name stands for now, or None if it has been removed."""
    store = open_store(source.store, access)
    if stored := layout.read(store, layout.snapshot_key(source.name), layout.StoredSnapshot):
        return stored.manifest
    _check_is_mounted(source.store)
    return None


def _check_is_mounted(location: str) -> None:
    folder = location.removeprefix("file://")
    if folder != location and not os.path.isdir(f"{folder}/{layout.SNAPSHOTS}"):
        raise NotFound(f"there is no store at {location}", hint="check that it is mounted")


class Listed(NamedTuple):
    url: str
    # By the store's clock, in seconds since 1970.
    pushed_at: float
    # Why it cannot be read, if it cannot.
    stored: layout.StoredSnapshot | AenvError


def list_snapshots(url: str, access: Access) -> list[Listed]:
    """List a store's snapshots, the last pushed first. One that cannot be read does not hide the others."""
    location = parse_store(url, access)
    _check_is_mounted(location)
    store = open_store(location, access)

    def read(entry: Entry) -> Listed | None:
        name = entry.key.removeprefix(layout.SNAPSHOTS).removesuffix(".json")
        try:
            stored = layout.read(store, entry.key, layout.StoredSnapshot)
        except (CorruptData, Incompatible, LimitExceeded) as error:
            return Listed(f"{location}/{name}", entry.modified, error)
        return Listed(f"{location}/{name}", entry.modified, stored) if stored else None

    entries = [entry for entry in store.entries(layout.SNAPSHOTS) if entry.key.endswith(".json")]
    return sorted(filter(None, Transfer().map(read, entries)), key=lambda one: (-one.pushed_at, one.url))


def delete_snapshot(url: str, access: Access) -> None:
    """Remove a snapshot's name. `collect_store` frees its layers."""
    source = parse_snapshot(url, access)
    store, key = open_store(source.store, access), layout.snapshot_key(source.name)
    if store.stat(key) is None:
        raise _no_snapshot(source)
    store.delete(key)


def adopt(store: ObjectStore, root: layout.Root, access: Access, mover: LayerMover) -> list[str]:
    """Record a document's blobs as copies, unless the store lacks some: then return those layers."""
    # A local file stands. It must not be evicted in favour of a blob that nobody has compared with it.
    blobs = {layer: blob for layer, blob in root.blobs.items() if not mover.is_local(layer)}
    present = mover.transfer.map(lambda blob: has_blob(store, blob), blobs.values())
    lacking = [layer for layer, is_present in zip(blobs, present, strict=True) if not is_present]
    if not lacking:
        record_copies(store, layout.Root(blobs=blobs), access, mover)
        for layer in root.blobs:
            mover.transfer.report(short(layer), "on demand" if layer in blobs else "already here")
    return lacking


def record_copies(store: ObjectStore, root: layout.Root, access: Access, mover: LayerMover) -> None:
    """Call this only once `root` is in the store: a local file with a copy may be evicted."""
    with file_errors(f"record the layers of {store.location}"):
        mover.remotes.remember(store.location, access)
        for layer, blob in root.blobs.items():
            mover.layers.add_copy(layer, blob.at(location_for(access.project, store.location)))


def _no_snapshot(source: SnapshotRef) -> NotFound:
    return NotFound(f"no snapshot {source}", hint="use the same URL that `aenv push` was given")
