"""Frees what nothing in a store refers to."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass

from aenv_cli.errors import CorruptData
from aenv_cli.registry.access import Access
from aenv_cli.registry.objects import BLOBS, Entry, ObjectStore, open_store
from aenv_cli.registry.reference import parse_store
from aenv_cli.registry.stores import layout
from aenv_cli.registry.stores.claims import ABANDONED_SECONDS, Claims
from aenv_cli.registry.transfer import Transfer

# Only what aenv itself names is ever deleted, since a prefix or a folder may hold other things.
_BLOB = re.compile(rf"{BLOBS}([0-9a-f]{{64}})\.zfile")
_HINT = re.compile(rf"{layout.HINTS}([0-9a-f-]{{36}})\.json")
_BOOT = re.compile(rf"{layout.BOOTS}([0-9a-f-]{{36}})\.json")
_LEFTOVER = re.compile(rf"{layout.CLAIMS}(push|gc)-[0-9a-f]{{32}}\.json|\w+/\.[0-9a-f]{{32}}\.partial")


@dataclass(frozen=True)
class Collected:
    objects: int
    bytes: int


def collect_store(url: str, access: Access, *, dry_run: bool = False) -> Collected:
    """Delete the blobs that no snapshot, converted image or running push needs."""
    store = open_store(parse_store(url, access), access)
    transfer, claims = Transfer(), Claims(store, "gc")
    folders = (BLOBS, layout.HINTS, layout.CLAIMS, layout.SNAPSHOTS, layout.IMAGES, layout.BOOTS)
    entries = [entry for listing in transfer.map(store.entries, folders) for entry in listing]
    horizon = time.time() - ABANDONED_SECONDS
    leftovers = [entry for entry in entries if _LEFTOVER.fullmatch(entry.key) and entry.modified < horizon]
    blobs = {f"sha256:{match[1]}": entry for entry in entries if (match := _BLOB.fullmatch(entry.key))}

    def delete(entry: Entry) -> None:
        claims.check()
        store.delete(entry.key)

    if not dry_run:
        transfer.map(delete, leftovers)
    # Claims before roots: a push writes its root before it drops its claims.
    claimed = claims.of_rivals()
    layers, live = _reachable(store, transfer)
    garbage = blobs.keys() - claimed - live
    if garbage and not dry_run:
        garbage = claims.take(garbage)
        layers, live = _reachable(store, transfer)
        garbage -= live
    hints = [entry for entry in entries if (match := _HINT.fullmatch(entry.key)) and match[1] not in layers]
    kept = blobs.keys() - garbage | claimed
    targets = transfer.map(lambda entry: _target(store, entry), hints)
    doomed = [entry for entry, digest in zip(hints, targets, strict=True) if digest not in kept]
    doomed += [entry for entry in entries if (match := _BOOT.fullmatch(entry.key)) and match[1] not in layers]
    doomed += [blobs[digest] for digest in garbage]
    if not dry_run:
        transfer.map(delete, doomed)
        # After a failure the claims stay, because a deletion may still be on its way.
        claims.release()
    freed = leftovers + doomed
    return Collected(len(freed), sum(entry.size for entry in freed))


def _reachable(store: ObjectStore, transfer: Transfer) -> tuple[set[str], set[str]]:
    """Return the layers and digests in use. A root that cannot be read stops the collection."""
    layers: set[str] = set()
    digests: set[str] = set()

    def mark(entry: Entry) -> None:
        if entry.key.endswith(".json") and (root := layout.read(store, entry.key, layout.Root)):
            layers.update(root.blobs)
            digests.update([blob.digest for blob in root.blobs.values()])

    transfer.map(mark, store.entries(layout.SNAPSHOTS) + store.entries(layout.IMAGES))
    return layers, digests


def _target(store: ObjectStore, entry: Entry) -> str | None:
    with suppress(CorruptData):
        if hint := layout.read(store, entry.key, layout.Hint):
            return hint.blob.digest
    return None
