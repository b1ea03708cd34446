"""The catalog's sandboxes and what happened to them."""

import sqlite3
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache

from aenv_cli.errors import Conflict
from aenv_cli.runtime.catalog.lookup import id_with_prefix, of_caller
from aenv_cli.runtime.projects import qualified, sees, shown
from aenv_cli.runtime.records import STATES, CountedState, Event, Sandbox, SandboxState, now, shortened

EVENT_LIMIT = 200
_PAGE = 100


@lru_cache(maxsize=64)
def _parsed(record: str) -> Sandbox:
    """One command looks its sandbox up several times. The key is the stored text, so nothing goes stale."""
    return Sandbox.model_validate_json(record)


class SandboxTable:
    """`find`, the listings and the counts show a project only its own. `get` is for IDs that the node has."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def put(self, sandbox: Sandbox) -> None:
        self.check_name_is_free(sandbox.options.name, sandbox.project, sandbox.id)
        self._db.execute(
            """INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT (id)
            DO UPDATE SET name = ?2, state = ?3, started = ?4, snapshot = ?5, salvage = ?6, record = ?7""",
            (
                sandbox.id,
                qualified(sandbox.options.name, sandbox.project) or None,
                sandbox.state,
                sandbox.started_at.timestamp(),
                sandbox.snapshot_id,
                sandbox.salvage_id,
                sandbox.model_dump_json(),
                sandbox.project,
            ),
        )

    def check_name_is_free(self, name: str, project: str | None = None, sandbox_id: str = "") -> None:
        query = "SELECT id FROM sandboxes WHERE name = ? AND id != ?"
        if name and (row := self._db.execute(query, (qualified(name, project), sandbox_id)).fetchone()):
            raise Conflict(
                f"sandbox {row[0]} has the name {name!r}", hint="choose another, or remove that one"
            )

    def delete(self, sandbox_id: str) -> None:
        self._db.execute("DELETE FROM sandboxes WHERE id = ?", (sandbox_id,))

    def _select(self, clause: str, *values: object) -> list[Sandbox]:
        rows = self._db.execute(f"SELECT record FROM sandboxes WHERE {clause}", values)
        return [_parsed(record) for (record,) in rows]

    def get(self, sandbox_id: str) -> Sandbox | None:
        return next(iter(self._select("id = ?", sandbox_id)), None)

    def find(self, reference: str) -> Sandbox | None:
        """Find a sandbox by its ID, its name or a unique prefix of the ID."""
        if (exact := self.get(reference)) and sees(exact.project):
            return exact
        if named := self._select("name = ?", qualified(reference)):
            return named[0]
        own = f"(SELECT id FROM sandboxes WHERE {of_caller()})"
        found = id_with_prefix(self._db, own, shortened(reference), "sandbox")
        return self.get(found) if found else None

    def all_names(self) -> list[str]:
        query = f"SELECT name FROM sandboxes WHERE name IS NOT NULL AND {of_caller()}"
        return [shown(name) for (name,) in self._db.execute(query)]

    def live_memory(self) -> dict[str, int]:
        """Return the MiB of each sandbox that runs or is idle."""
        is_live = "(state = 'running' OR json_extract(record, '$.dozing'))"
        query = f"SELECT id, json_extract(record, '$.memory_mb') FROM sandboxes WHERE {of_caller()}"
        return dict(self._db.execute(f"{query} AND {is_live}"))

    def with_ports(self) -> list[Sandbox]:
        return self._select("json_array_length(record, '$.options.ports')")

    def with_networks(self) -> list[Sandbox]:
        return self._select("json_array_length(record, '$.options.networks')")

    def based_on(self, snapshot_id: str) -> list[Sandbox]:
        return self._select("snapshot = ?1 OR salvage = ?1", snapshot_id)

    def count(self, state: CountedState) -> int:
        stored = "paused" if state == "stopped" else state
        query = f"SELECT count(*) FROM sandboxes WHERE state = ? AND {of_caller()}"
        if stored == "paused":
            main = "coalesce(json_extract(record, '$.main.status'), 'running')"
            query += f" AND {main} {'!=' if state == 'stopped' else '='} 'running'"
        return int(self._db.execute(query, (stored,)).fetchone()[0])

    def by_start(
        self,
        states: Iterable[SandboxState] = STATES,
        *,
        newest_first: bool = True,
        past: tuple[datetime, str] | None = None,
    ) -> Iterator[Sandbox]:
        """Read a page at a time, so that a caller who stops early pays only for what it took."""
        states = list(states)
        beyond, order, edge = ("<", "DESC", float("inf")) if newest_first else (">", "ASC", 0.0)
        clause = (
            f"{of_caller()} AND {'+' if len(states) > 1 else ''}state IN ({', '.join('?' * len(states))}) "
            f"AND (started, id) {beyond} (?, ?) ORDER BY started {order}, id {order} LIMIT {_PAGE}"
        )
        cursor = (past[0].timestamp(), past[1]) if past else (edge, "")
        while page := self._select(clause, *states, *cursor):
            yield from page
            cursor = (page[-1].started_at.timestamp(), page[-1].id)

    def add_event(self, sandbox_id: str, message: str) -> None:
        self._db.execute("INSERT INTO events VALUES (?, ?, ?)", (sandbox_id, now().timestamp(), message))
        self._db.execute(
            """DELETE FROM events WHERE rowid IN
            (SELECT rowid FROM events WHERE sandbox = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)""",
            (sandbox_id, EVENT_LIMIT),
        )

    def events(self, sandbox_id: str) -> list[Event]:
        rows = self._db.execute(
            "SELECT time, message FROM events WHERE sandbox = ? ORDER BY rowid", (sandbox_id,)
        )
        return [Event(time=datetime.fromtimestamp(time, UTC), message=message) for time, message in rows]
