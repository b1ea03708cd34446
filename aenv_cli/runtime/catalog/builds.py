"""The catalog's template builds and their logs."""

import sqlite3
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.projects import project_of, qualified, sees, shown

BuildStatus = Literal["waiting", "building", "ready", "error"]
Level = Literal["info", "warn", "error"]


class Build(Record):
    id: str
    # The same for all builds of one name.
    template_id: str
    name: str
    tags: tuple[str, ...]
    status: BuildStatus = "waiting"
    created_at: datetime
    updated_at: datetime
    # Zero is the default.
    cpus: int = 0
    memory_mb: int = 0
    # Builds that share their work share its log.
    log_id: str = ""
    snapshot_id: str = ""
    error: str = ""
    error_code: str = ""
    hint: str = ""
    failed_step: str = ""

    @property
    def is_over(self) -> bool:
        return self.status in ("ready", "error")


class LogLine(NamedTuple):
    time: datetime
    level: Level
    step: str
    message: str


class BuildTable:
    """A build is the project's under whose name it is stored."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def put(self, build: Build) -> None:
        build = build.model_copy(update={"name": qualified(build.name)})
        keys = (build.id, build.template_id, build.name, build.status, build.snapshot_id, build.log_id)
        self._db.execute(
            "REPLACE INTO builds VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            (*keys, build.created_at.timestamp(), build.model_dump_json()),
        )

    def _select(self, clause: str, *values: object, limit: int = -1) -> list[Build]:
        query = f"SELECT record FROM builds WHERE {clause} ORDER BY created DESC, id DESC LIMIT {limit}"
        builds = (Build.model_validate_json(record) for (record,) in self._db.execute(query, values))
        return [
            one.model_copy(update={"name": shown(one.name)}) for one in builds if sees(project_of(one.name))
        ]

    def _newest(self, clause: str, *values: object) -> Build | None:
        return next(iter(self._select(clause, *values, limit=1)), None)

    def get(self, build_id: str) -> Build | None:
        return self._newest("id = ?", build_id)

    def of_name(self, name: str) -> list[Build]:
        """List them, newest first."""
        return self._select("name = ?", qualified(name))

    def latest(self, name_or_template_id: str) -> Build | None:
        return self._newest("name = ? OR template = ?", qualified(name_or_template_id), name_or_template_id)

    def that_made(self, snapshot_id: str) -> Build | None:
        return self._newest("snapshot = ?", snapshot_id)

    def snapshots_by_build(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT id, snapshot FROM builds WHERE status = 'ready'"))

    def unfinished(self) -> list[Build]:
        return self._select("status IN ('waiting', 'building')")

    def forget(self, before: datetime) -> None:
        """Forget the builds from before that time, but for those whose template is still there."""
        kept = "SELECT 1 FROM snapshots WHERE id = snapshot AND kind = 'template'"
        self._delete(f"created < ? AND status != 'building' AND NOT EXISTS ({kept})", before.timestamp())

    def forget_name(self, name: str) -> None:
        self._delete("name = ?", qualified(name))

    def _delete(self, clause: str, value: object) -> None:
        logs = self._db.execute(f"DELETE FROM builds WHERE {clause} RETURNING log", (value,)).fetchall()
        unused = "log = ?1 AND NOT EXISTS (SELECT 1 FROM builds WHERE log = ?1)"
        self._db.executemany(f"DELETE FROM build_logs WHERE {unused}", logs)

    def add_lines(self, log_id: str, offset: int, lines: Iterable[LogLine]) -> None:
        """Add nothing to a log whose builds have all been forgotten."""
        self._db.executemany(
            "INSERT INTO build_logs SELECT ?1, ?2, ?3, ?4, ?5, ?6 FROM builds WHERE log = ?1 LIMIT 1",
            ((log_id, number, line.time.timestamp(), *line[1:]) for number, line in enumerate(lines, offset)),
        )

    def lines(self, log_id: str, offset: int, limit: int) -> list[LogLine]:
        query = "SELECT time, level, step, message FROM build_logs WHERE log = ? AND number >= ?"
        rows = self._db.execute(f"{query} ORDER BY number LIMIT ?", (log_id, offset, limit))
        return [LogLine(datetime.fromtimestamp(time, UTC), *rest) for time, *rest in rows]
