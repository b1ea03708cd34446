"""history.db. It is apart from the catalog, so that its size and its failures hold up no sandbox."""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from aenv_cli.errors import AenvError, Incompatible
from aenv_cli.runtime.catalog.lookup import of_caller
from aenv_cli.runtime.history import egress
from aenv_cli.runtime.history.models import Removal, SandboxHistory, Step, Summary
from aenv_cli.runtime.network.journal import Entry, Visit
from aenv_cli.runtime.projects import qualified

log = logging.getLogger(__name__)

STEP_LIMIT = 1000
REMOVAL_LIMIT = 10_000

# Each entry takes the format one version further; add entries, never edit them.
MIGRATIONS = [
    """
    CREATE TABLE steps (
        sandbox TEXT NOT NULL,
        number INTEGER NOT NULL,
        command_id TEXT NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (sandbox, number)
    ) WITHOUT ROWID;

    -- For a history that does not begin with step 1: where it does, and why.
    CREATE TABLE gaps (sandbox TEXT PRIMARY KEY, first_step INTEGER NOT NULL, reason TEXT NOT NULL);

    CREATE TABLE removals (id TEXT PRIMARY KEY, name TEXT NOT NULL, time REAL NOT NULL, cause TEXT NOT NULL);
    CREATE INDEX removals_by_name ON removals (name) WHERE name != '';
    CREATE INDEX removals_by_time ON removals (time);
    """,
    """
    ALTER TABLE removals ADD COLUMN project TEXT NOT NULL DEFAULT '';
    ALTER TABLE removals ADD COLUMN summary TEXT;
    """,
    """
    CREATE TABLE egress (
        sandbox TEXT NOT NULL, kind TEXT NOT NULL, outcome TEXT NOT NULL, name TEXT NOT NULL,
        address TEXT NOT NULL, port INTEGER NOT NULL, protocol TEXT NOT NULL, detail TEXT NOT NULL,
        first REAL NOT NULL, last REAL NOT NULL, times INTEGER NOT NULL,
        PRIMARY KEY (sandbox, kind, outcome, name, address, port, protocol, detail)
    ) WITHOUT ROWID
    """,
]


class HistoryDatabase:
    """A write survives `kill -9`. One that fails, as on a full disk, is logged and dropped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_failing = False
        # For each sandbox, a gap in place of the egress that could not be written.
        self._unwritten: dict[str, list[Entry]] = {}
        try:
            self._db = _open(path)
        except (sqlite3.Error, Incompatible) as error:
            log.error("cannot open %s, so histories last only as long as this node: %s", path, error)
            self._db = _open(":memory:")

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._db:
                yield
            self._is_failing = False
        except sqlite3.Error as error:
            if not self._is_failing:
                log.error("cannot write %s, so histories will lack steps: %s", self._path, error)
            self._is_failing = True

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise AenvError(
                f"cannot read {self._path}: {error}", hint="delete it while the node is stopped"
            ) from None

    def _put(self, sandbox_id: str, step: Step) -> None:
        row = (sandbox_id, step.number, step.command_id, step.model_dump_json(exclude_defaults=True))
        self._db.execute("REPLACE INTO steps VALUES (?, ?, ?, ?)", row)

    def put(self, sandbox_id: str, step: Step) -> None:
        with self._writing():
            self._put(sandbox_id, step)
            self._db.execute(
                "DELETE FROM steps WHERE sandbox = ? AND number <= ?", (sandbox_id, step.number - STEP_LIMIT)
            )

    def _steps(self, clause: str, *values: object) -> list[Step]:
        rows = self._rows(f"SELECT record FROM steps WHERE sandbox = ? {clause}", *values)
        return [Step.model_validate_json(record) for (record,) in rows]

    def steps(self, sandbox_id: str) -> list[Step]:
        return self._steps("ORDER BY number", sandbox_id)

    def step_of(self, sandbox_id: str, command_id: str) -> Step | None:
        found = self._steps("AND command_id = ? ORDER BY number DESC LIMIT 1", sandbox_id, command_id)
        return found[0] if found else None

    def gap(self, sandbox_id: str) -> tuple[int, str]:
        """Return the number of the first step that this node can know of, and why if that is not 1."""
        rows = self._rows("SELECT first_step, reason FROM gaps WHERE sandbox = ?", sandbox_id)
        return (rows[0][0], rows[0][1]) if rows else (1, "")

    def next_step(self, sandbox_id: str) -> int:
        last = self._rows("SELECT max(number) FROM steps WHERE sandbox = ?", sandbox_id)[0][0]
        return int(last) + 1 if last else self.gap(sandbox_id)[0]

    def replace(self, history: SandboxHistory) -> None:
        with self._writing():
            self._drop_steps(history.sandbox_id)
            for step in history.steps:
                self._put(history.sandbox_id, step)
            if history.missing:
                first = history.steps[0].number if history.steps else history.next_step
                row = (history.sandbox_id, first, history.missing)
                self._db.execute("INSERT INTO gaps VALUES (?, ?, ?)", row)

    def _drop_steps(self, sandbox_id: str) -> None:
        for table in ("steps", "gaps"):
            self._db.execute(f"DELETE FROM {table} WHERE sandbox = ?", (sandbox_id,))

    def add_egress(self, sandbox_id: str, entries: Sequence[Entry]) -> None:
        if entries := [*self._unwritten.pop(sandbox_id, ()), *entries]:
            with self._writing():
                egress.add(self._db, sandbox_id, entries)
            if self._is_failing:
                self._unwritten[sandbox_id] = [egress.unwritten(entries)]

    def egress(self, sandbox_id: str) -> list[Entry]:
        rows = self._rows("SELECT * FROM egress WHERE sandbox = ? ORDER BY first", sandbox_id)
        entries = [Entry(Visit(*visit), first, last, times) for _, *visit, first, last, times in rows]
        return entries + self._unwritten.get(sandbox_id, [])

    def forget(self, sandbox_id: str) -> None:
        self._unwritten.pop(sandbox_id, None)
        with self._writing():
            self._db.execute("DELETE FROM egress WHERE sandbox = ?", (sandbox_id,))
            self._drop_steps(sandbox_id)
            self._db.execute("DELETE FROM removals WHERE id = ?", (sandbox_id,))

    def add_removal(self, removal: Removal) -> None:
        name = qualified(removal.name, removal.project)
        summary = removal.summary and removal.summary.model_dump_json()
        row = (removal.sandbox_id, name, removal.time.timestamp(), removal.cause, removal.project, summary)
        with self._writing():
            self._db.execute("REPLACE INTO removals VALUES (?, ?, ?, ?, ?, ?)", row)

    def removal(self, reference: str) -> Removal | None:
        """Find a removed sandbox by its ID, a unique prefix of that, or as the last to have had a name."""
        select = f"SELECT * FROM removals WHERE {of_caller()} AND"
        rows = (
            self._rows(f"{select} id = ?", reference)
            or self._rows(
                f"{select} name = ? AND name != '' ORDER BY time DESC LIMIT 1", qualified(reference)
            )
            or self._rows(f"{select} id >= ?1 AND id < ?1 || '~' AND ?1 != '' LIMIT 2", reference)
        )
        if len(rows) != 1:
            return None
        sandbox_id, key, seconds, cause, project, summary = rows[0]
        return Removal(
            sandbox_id=sandbox_id,
            name=key.rpartition("~")[2],
            time=datetime.fromtimestamp(seconds, UTC),
            cause=cause,
            project=project,
            summary=summary and Summary.model_validate_json(summary),
        )

    def outdated(self, before: datetime) -> list[str]:
        """The sandboxes that were removed before a time, and the oldest of too many."""
        surplus = "SELECT id FROM (SELECT id FROM removals ORDER BY time DESC LIMIT -1 OFFSET ?)"
        query = f"SELECT id FROM removals WHERE time < ? UNION {surplus}"
        return [row[0] for row in self._rows(query, before.timestamp(), REMOVAL_LIMIT)]


def _open(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path)
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > len(MIGRATIONS):
            raise Incompatible(f"it has format {version}, and this aenv reads up to {len(MIGRATIONS)}")
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            db.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT")
    except BaseException:
        db.close()
        raise
    return db
