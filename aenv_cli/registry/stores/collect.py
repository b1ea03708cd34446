"""Frees what nothing in a store refers to."""

import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from aenv_cli.errors import CorruptData, Incompatible, LimitExceeded
from aenv_cli.registry.access import Access
from aenv_cli.registry.objects import BLOBS, TABLES, Entry, ObjectStore, open_store
from aenv_cli.registry.reference import parse_store
from aenv_cli.registry.stores import layout
from aenv_cli.registry.stores.claims import ABANDONED_SECONDS, Claims
from aenv_cli.registry.transfer import Transfer

_FOLDERS = (
    BLOBS,
    TABLES,
    layout.HINTS,
    layout.CLAIMS,
    layout.SNAPSHOTS,
    layout.IMAGES,
    layout.BOOTS,
    layout.REPLACED,
)
# Only what aenv itself names is ever deleted, since a prefix or a folder may hold other things.
_BLOB = re.compile(rf"{BLOBS}([0-9a-f]{{64}})\.zfile")
_TABLE = re.compile(rf"{TABLES}([0-9a-f]{{64}})\.table")
_HINT = re.compile(rf"{layout.HINTS}([0-9a-f-]{{36}})\.json")
_BOOT = re.compile(rf"{layout.BOOTS}([0-9a-f-]{{36}})\.json")
_REPLACED = re.compile(rf"{layout.REPLACED}[0-9a-f]{{32}}\.json")
_LEFTOVER = re.compile(rf"{layout.CLAIMS}(push|gc)-[0-9a-f]{{32}}\.json|\w+/\.[0-9a-f]{{32}}\.partial")
# A push collects once the oldest of its name's replaced blobs has waited this many grace periods.
_BATCH = 1.25

# Returns the digests that must stay, whatever the store says.
Spared = Callable[[], set[str]]


@dataclass(frozen=True)
class Collected:
    objects: int
    bytes: int


def collect_store(url: str, access: Access, *, dry_run: bool = False, grace_seconds: float = 0) -> Collected:
    """Delete the blobs that no snapshot, converted image or running push needs.

    Those that a name ceased to use within the last `grace_seconds` stay.
    """
    store = open_store(parse_store(url, access), access)
    return _collect(store, time.time() - grace_seconds if grace_seconds else math.inf, dry_run=dry_run)


def note_replacement(store: ObjectStore, name: str, new: layout.Root) -> None:
    """Record which blobs a name will cease to use. Call this before `new` takes the name."""
    # One that cannot be read is replaced all the same, and its blobs wait for `collect_store`.
    with suppress(CorruptData, Incompatible, LimitExceeded):
        old = layout.read(store, layout.snapshot_key(name), layout.Root)
        if old and (dropped := _digests(old) - _digests(new)):
            key = f"{layout.replaced_prefix(name)}{os.urandom(8).hex()}.json"
            layout.write(store, key, layout.Replaced(digests=tuple(sorted(dropped))))


def collect_replaced(store: ObjectStore, name: str, grace_seconds: float, spared: Spared) -> None:
    """Delete the blobs that pushes replaced over `grace_seconds` ago, if enough of this name's are due."""
    times = [entry.modified for entry in store.entries(layout.replaced_prefix(name))]
    # Measured by the store's clock alone. A collection reads every manifest, so it waits for a batch.
    if times and max(times) - min(times) > _BATCH * grace_seconds:
        _collect(store, max(times) - grace_seconds, only_replaced_but=spared)


def _collect(
    store: ObjectStore,
    replaced_before: float,
    *,
    only_replaced_but: Spared | None = None,
    dry_run: bool = False,
) -> Collected:
    transfer, claims = Transfer(), Claims(store, "gc")
    entries = [entry for listing in transfer.map(store.entries, _FOLDERS) for entry in listing]
    horizon = time.time() - ABANDONED_SECONDS
    leftovers = [entry for entry in entries if _LEFTOVER.fullmatch(entry.key) and entry.modified < horizon]
    blobs = {f"sha256:{match[1]}": entry for entry in entries if (match := _BLOB.fullmatch(entry.key))}
    tables = {f"sha256:{match[1]}": entry for entry in entries if (match := _TABLE.fullmatch(entry.key))}

    def delete(entry: Entry) -> None:
        claims.check()
        store.delete(entry.key)

    if not dry_run:
        transfer.map(delete, leftovers)
    # Claims before roots: a push writes its root before it drops its claims.
    claimed = claims.of_rivals()
    layers, live = _reachable(store, transfer)
    # Roots before replacements: a push records what it replaces before it writes its root.
    due, released, recent = _replacements(store, transfer, replaced_before)
    garbage = (blobs.keys() | tables.keys()) - claimed - live - recent
    if only_replaced_but:
        garbage = (garbage & released) - only_replaced_but()
    if garbage and not dry_run:
        garbage = claims.take(garbage)
        layers, live = _reachable(store, transfer)
        garbage -= live
    hints = [entry for entry in entries if (match := _HINT.fullmatch(entry.key)) and match[1] not in layers]
    kept = blobs.keys() - garbage | claimed
    targets = transfer.map(lambda entry: _target(store, entry), hints)
    doomed = [entry for entry, digest in zip(hints, targets, strict=True) if digest not in kept]
    doomed += [entry for entry in entries if (match := _BOOT.fullmatch(entry.key)) and match[1] not in layers]
    doomed += [found[digest] for found in (blobs, tables) for digest in garbage & found.keys()]
    if not dry_run:
        transfer.map(delete, doomed)
        transfer.map(delete, due)  # Last, so that a collection which fails is tried again.
        # After a failure the claims stay, because a deletion may still be on its way.
        claims.release()
    freed = leftovers + doomed + due
    return Collected(len(freed), sum(entry.size for entry in freed))


def _reachable(store: ObjectStore, transfer: Transfer) -> tuple[set[str], set[str]]:
    """Return the layers and digests in use. A root that cannot be read stops the collection."""
    layers: set[str] = set()
    digests: set[str] = set()

    def mark(entry: Entry) -> None:
        if entry.key.endswith(".json") and (root := layout.read(store, entry.key, layout.Root)):
            layers.update(root.blobs)
            digests.update(_digests(root))

    transfer.map(mark, store.entries(layout.SNAPSHOTS) + store.entries(layout.IMAGES))
    return layers, digests


def _replacements(
    store: ObjectStore, transfer: Transfer, before: float
) -> tuple[list[Entry], set[str], set[str]]:
    """Return the records older than `before`, the digests in those, and the digests in the newer ones."""
    entries = [entry for entry in store.entries(layout.REPLACED) if _REPLACED.fullmatch(entry.key)]
    records = transfer.map(lambda entry: layout.read(store, entry.key, layout.Replaced), entries)
    old: set[str] = set()
    recent: set[str] = set()
    for entry, record in zip(entries, records, strict=True):
        (old if entry.modified < before else recent).update(record.digests if record else ())
    return [entry for entry in entries if entry.modified < before], old, recent


def _digests(root: layout.Root) -> set[str]:
    return {blob.digest for blob in root.blobs.values()}


def _target(store: ObjectStore, entry: Entry) -> str | None:
    with suppress(CorruptData):
        if hint := layout.read(store, entry.key, layout.Hint):
            return hint.blob.digest
    return None
