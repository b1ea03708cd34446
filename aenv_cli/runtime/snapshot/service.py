"""Snapshots as users see them: finding, naming and removing them."""

from aenv_cli.errors import NotFound
from aenv_cli.registry.manifest import Manifest
from aenv_cli.registry.reference import spellings
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.catalog.snapshots import check_is_own
from aenv_cli.runtime.projects import sees, within
from aenv_cli.runtime.records import Sandbox, Snapshot, check_name, new_id, now
from aenv_cli.runtime.snapshot.durability import Durability


def derive(manifest: Manifest, **changes: object) -> Manifest:
    return manifest.successor(new_id(), now(), **changes)


class Snapshots:
    def __init__(self, catalog: Catalog, durability: Durability) -> None:
        self._catalog = catalog
        self._table = catalog.snapshots
        self._durability = durability
        self.pinning, self.flush = durability.pinning, durability.flush
        self.newest_first, self.names = self._table.newest_first, self._table.all_names
        self.expiring, self.on_change = self._table.expiring, self._table.on_change

    def look_up(self, reference: str) -> Snapshot | None:
        """Find what users can see, by name, ID or prefix."""
        return self._table.find(reference)

    def exactly(self, name_or_id: str) -> Snapshot | None:
        """Like `look_up`, but a prefix finds nothing."""
        found = (
            self._table.named(name_or_id) or self._table.seen(name_or_id) or self._table.pinned(name_or_id)
        )
        return found if found and found.kind in ("template", "snapshot") else None

    def parent_of(self, state: Sandbox | Snapshot) -> Snapshot | None:
        """A shared template does not share its parent."""
        get = self._table.get if sees(state.project) else self._table.seen
        return get((state.parent_id if isinstance(state, Sandbox) else state.manifest.parent) or "")

    def find(self, reference: str) -> Snapshot:
        if snapshot := self.look_up(reference):
            return snapshot
        raise NotFound(
            f"no template or snapshot {reference!r}",
            hint="`aenv template ls` and `aenv snapshot ls` list them",
        )

    def get(self, snapshot_id: str) -> Snapshot:
        """Get one of any kind."""
        if snapshot := self._table.get(snapshot_id):
            return snapshot
        raise NotFound(f"snapshot {snapshot_id} has been removed", hint="`aenv snapshot ls` lists those left")

    def add(
        self,
        snapshot: Snapshot,
        *,
        predecessor: str | None = None,
        cache_key: str | None = None,
        owner: str | None = None,
    ) -> Snapshot:
        with self._catalog.transaction(), within(snapshot.project):
            self._table.add(snapshot, predecessor=predecessor, cache_key=cache_key, owner=owner)
            for name in snapshot.names:
                self.name(snapshot.id, name)
        self._durability.consider(snapshot.id)
        return snapshot

    def add_cold(self, snapshot: Snapshot, **changes: object) -> Snapshot:
        """Return a form of `snapshot` that has no memory, and so boots from its disk."""
        if not snapshot.manifest.frozen and not changes:
            return snapshot
        return self.add_transient(derive(self.get(snapshot.id).manifest, frozen=None, **changes), snapshot.id)

    def add_transient(self, manifest: Manifest, predecessor: str | None = None) -> Snapshot:
        """Add an internal snapshot, which goes by itself unless a sandbox starts from it in a moment."""
        self._durability.pin_briefly(manifest.id)
        return self.add(Snapshot(manifest=manifest, kind="internal"), predecessor=predecessor)

    def name(self, snapshot_id: str, name: str) -> None:
        """Give a name, taking it from its last holder. A user's snapshot then stays, under its ID."""
        check_name(name)
        with self._catalog.transaction():
            holder = self._table.named(name)
            self._table.set_name(name, snapshot_id)
            is_replaced = holder and holder.id != snapshot_id and sees(holder.project)
            if holder and is_replaced and holder.kind == "template" and holder.names == (name,):
                self.discard(holder.id)

    def remove(self, reference: str) -> Snapshot:
        """Remove a name; with the last one, or by ID, the snapshot. Sandboxes keep what they use."""
        check_is_own(snapshot := self.find(reference))
        name = next((name for name in spellings(reference) if name in snapshot.names), None)
        with self._catalog.transaction():
            if name and len(snapshot.names) > 1:
                self._table.remove_name(name)
            else:
                self.discard(snapshot.id)
        return snapshot

    def discard(self, snapshot_id: str) -> None:
        with self._catalog.transaction():
            self._durability.consider(*self._table.hide(snapshot_id))
