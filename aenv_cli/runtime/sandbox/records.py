"""Sandboxes' records: finding them, committing each change, and telling the rest of the node."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime

from aenv_cli.observers import Observers
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.history import Events, HistoryDatabase, Removal, publish_change
from aenv_cli.runtime.projects import sees
from aenv_cli.runtime.records import STATES, CountedState, Event, Sandbox, SandboxState, Snapshot
from aenv_cli.runtime.sandbox.errors import no_sandbox
from aenv_cli.runtime.snapshot.durability import Durability
from aenv_cli.runtime.snapshot.service import Snapshots

log = logging.getLogger(__name__)

# A record before and after a commit, with the commit's event and snapshot.
_Change = tuple[Sandbox | None, Sandbox, str, Snapshot | None]


class SandboxRecords:
    def __init__(
        self,
        catalog: Catalog,
        snapshots: Snapshots,
        durability: Durability,
        history: HistoryDatabase,
        events: Events,
    ) -> None:
        self._catalog = catalog
        self._table = catalog.sandboxes
        self._snapshots = snapshots
        self._durability = durability
        self._history = history
        self._events = events
        # Told of each change once it is committed: the sandbox's ID, and its record or None if it is gone.
        self.on_change = Observers[[str, Sandbox | None]]()
        self._unannounced: list[_Change] | None = None

    def get(self, sandbox_id: str) -> Sandbox | None:
        return self._table.get(sandbox_id)

    def seen(self, sandbox_id: str) -> Sandbox | None:
        """Like `get`, for an ID that comes from the caller."""
        found = self._table.get(sandbox_id)
        return found if found and sees(found.project) else None

    def look_up(self, reference: str) -> Sandbox | None:
        """Find a sandbox by its ID, its name or a unique prefix of the ID."""
        return self._table.find(reference)

    def find(self, reference: str) -> Sandbox:
        if sandbox := self.look_up(reference):
            return sandbox
        raise no_sandbox(reference, self.removal(reference))

    def removal(self, reference: str) -> Removal | None:
        """When and why a sandbox went, for as long as its history stays."""
        return self._history.removal(reference)

    def by_start(
        self,
        states: Iterable[SandboxState] = STATES,
        *,
        newest_first: bool = True,
        past: tuple[datetime, str] | None = None,
    ) -> Iterator[Sandbox]:
        return self._table.by_start(states, newest_first=newest_first, past=past)

    def count(self, state: CountedState) -> int:
        return self._table.count(state)

    def names(self) -> list[str]:
        return self._table.all_names()

    def with_ports(self) -> list[Sandbox]:
        return self._table.with_ports()

    def with_networks(self) -> list[Sandbox]:
        return self._table.with_networks()

    def events(self, sandbox_id: str) -> list[Event]:
        return self._table.events(sandbox_id)

    def check_name_is_free(self, name: str, project: str | None = None) -> None:
        self._table.check_name_is_free(name, project)

    def commit(self, sandbox: Sandbox, event: str = "", adding: Snapshot | None = None) -> Sandbox:
        """Store a sandbox's record, together with the snapshot that it has just made."""
        before, sandbox = self._store(sandbox, event, adding)
        if self._unannounced is None:
            self._announce(before, sandbox, event, adding)
        else:
            self._unannounced.append((before, sandbox, event, adding))
        return sandbox

    @contextmanager
    def together(self) -> Iterator[None]:
        """Make the block's commits one transaction, and tell of them at its end. The block must not await."""
        changes = self._unannounced = []
        try:
            with self._catalog.transaction():
                yield
        finally:
            self._unannounced = None
        for change in changes:
            self._announce(*change)

    def _announce(
        self, before: Sandbox | None, sandbox: Sandbox, event: str, adding: Snapshot | None
    ) -> None:
        if adding and adding.kind == "snapshot":
            self._events.publish("snapshot", sandbox, snapshot=adding.label)
        publish_change(self._events, before, sandbox, event)
        self.on_change.notify(sandbox.id, sandbox)

    def move_in(self, sandbox: Sandbox, event: str) -> None:
        """Store the record of a sandbox that was another node's."""
        self._store(sandbox, event, None)
        self._events.publish("moved_in", sandbox, message=event)
        self.on_change.notify(sandbox.id, sandbox)

    def _store(self, sandbox: Sandbox, event: str, adding: Snapshot | None) -> tuple[Sandbox | None, Sandbox]:
        with self._catalog.transaction():
            if before := self._table.get(sandbox.id):
                # `note_stored` takes no lock, so the caller's copy of these may be out of date.
                sandbox = sandbox.but(node=before.node, stored_id=before.stored_id)
            if adding:
                self._snapshots.add(adding, predecessor=before.snapshot_id if before else None)
            self._table.put(sandbox)
            if event:
                self._table.add_event(sandbox.id, event)
        if event:
            log.info("%s", event, extra={"sandbox": sandbox.id})
        if before:
            self._durability.consider(before.snapshot_id, before.salvage_id)
        return before, sandbox

    def note_stored(self, sandbox_id: str, node: str, stored_id: str) -> None:
        """Record a sandbox's node in a cluster, and its newest snapshot that would outlive that node."""
        sandbox = self._table.get(sandbox_id)
        if sandbox and (sandbox.node, sandbox.stored_id) != (node, stored_id):
            with self._catalog.transaction():
                self._table.put(sandbox.but(node=node, stored_id=stored_id))

    def delete(self, sandbox: Sandbox, cause: str = "removed") -> None:
        # First, so that no history is left with nothing to end it. It counts only once the record has gone.
        self._history.add_removal(Removal.of(sandbox, cause))
        self._drop(sandbox, "removed", cause)

    def move_out(self, sandbox: Sandbox) -> None:
        """Drop the record of a sandbox that is another node's now."""
        self._drop(sandbox, "moved_out", "moved")

    def _drop(self, sandbox: Sandbox, kind: str, cause: str) -> None:
        with self._catalog.transaction():
            self._table.delete(sandbox.id)
        self._durability.consider(sandbox.snapshot_id, sandbox.salvage_id)
        log.info("%s", cause, extra={"sandbox": sandbox.id})
        self._events.publish(kind, sandbox, cause=cause)
        self.on_change.notify(sandbox.id, None)
